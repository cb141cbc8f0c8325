"""What a GPU can do, and which set of kernels it therefore gets."""

import os
from dataclasses import dataclass
from functools import cache

import torch
import triton

# Gluon is experimental and changes between releases, so the Hopper kernels are used only where they have been run.
GLUON_RELEASES = ("3.6", "3.7", "3.8", "3.9")

_HOPPER = (9, 0)

# The kernels count on multiplications being fused with additions. Triton 3.9 warns unless that is asked for.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


@dataclass(frozen=True, slots=True)
class Hardware:
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may have

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_pdl(self) -> bool:
        return self.capability >= _HOPPER

    @property
    def runs_gluon(self) -> bool:
        return self.capability == _HOPPER and triton.__version__.rpartition(".")[0] in GLUON_RELEASES


# For tensors that are on no GPU, as in Triton's interpreter.
STAND_IN = Hardware((8, 9), 8, 227 * 1024)


@cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return STAND_IN
    card = torch.cuda.get_device_properties(device)
    return Hardware((card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin)  # type: ignore[attr-defined]


def kernel_set(device: torch.device) -> tuple[str, str | None]:
    """The name of the kernels that this GPU gets, and a warning if it could have faster ones."""
    card, release = hardware(device), f"Triton {triton.__version__}"
    if card.runs_gluon:
        return f"the Hopper kernels, on {release}", None
    name = f"the portable kernels, on {release}"
    if card.capability != _HOPPER:
        return name, None
    return name, (
        f"the faster Hopper kernels are off, because they have not been tested with {release}: "
        f"install a torch that brings Triton {GLUON_RELEASES[0]} to {GLUON_RELEASES[-1]}"
    )
