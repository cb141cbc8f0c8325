"""Activation functions, by their names in transformers' configs."""

from functools import partial

import torch.nn.functional as F

from disagg.config.errors import DisaggError
from disagg.kernels.interface import Layer

_ACTIVATIONS: dict[str, Layer] = {
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
    "gelu": F.gelu,
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(F.gelu, approximate="tanh")),
}


def activation(name: str) -> Layer:
    if name not in _ACTIVATIONS:
        raise DisaggError(f"the activation {name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
