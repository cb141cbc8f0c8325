"""Operations on each token's row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import Norm

_TYPICAL_BATCH = 16


def pack(weight: Tensor) -> Tensor:
    # For the few rows of a decode step, oneDNN on its own blocked format is about 1.6 times as fast as BLAS.
    x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if x86 and weight.is_cpu and weight.dtype == torch.float32:
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_BATCH)
    return weight


def linear(x: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor:
    if packed.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
    return F.linear(x, packed, bias)


def rms_norm(x: Tensor, norm: Norm, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if residual is not None:
        x = x + residual
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps), x


def gated_silu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)
