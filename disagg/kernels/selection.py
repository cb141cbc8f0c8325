"""Chooses the implementation of `Kernels` for a device and a KV format."""

from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import cast

import torch

from disagg.config.errors import DisaggError
from disagg.config.kv_formats import Format
from disagg.kernels.interface import Kernels


def kernels_for(device: torch.device, kv_format: Format = "plain") -> Kernels:
    if device.type != "cuda":
        from disagg.kernels import reference

        return in_format(reference, kv_format)
    try:
        from disagg.kernels.gpu import ops as gpu
    except ImportError as error:
        raise DisaggError(f"a GPU needs Triton, which did not load ({error}): install it or use --device cpu") from None
    if kv_format == "fp8" and torch.cuda.get_device_capability(device) < (8, 9):
        raise DisaggError("--kv-cache-dtype fp8 needs a GPU of compute capability 8.9 or later: give kvarn4 or auto")
    return in_format(gpu, kv_format)


def kernel_set(device: torch.device) -> tuple[str, str | None]:
    """The name of the kernels that a device gets, and a warning if it could have faster ones."""
    if device.type != "cuda":
        return "the reference kernels, in plain torch", None
    kernels_for(device)  # raises a DisaggError if Triton does not load
    from disagg.kernels.gpu import hardware

    return hardware.kernel_set(device)


def in_format(kernels: Kernels, kv_format: Format) -> Kernels:
    """The kernels for a KV format. A quantised format is a module in `KV_FORMATS`, with the kernels it replaces."""
    if kv_format == "plain":
        return kernels
    package = cast(ModuleType, kernels)
    own = import_module(f"{package.KV_FORMATS}.{kv_format}")
    return cast(
        Kernels, SimpleNamespace(**{name: getattr(own, name, getattr(kernels, name)) for name in package.__all__})
    )
