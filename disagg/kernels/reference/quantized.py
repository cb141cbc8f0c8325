"""Products with quantised weights. They are widened for each product, a few rows at a time, and never kept so."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import Layer
from disagg.kernels.quantized import FP8, LARGEST_CODE, LEAST_SCALE, QuantizedMatrix

_WEIGHTS_AT_ONCE = 2**18  # which stay in a core's cache between the passes over them


def quantized_linear(weight: QuantizedMatrix, bias: Tensor | None = None) -> Layer:
    return lambda x: packed_product(x, weight) if bias is None else packed_product(x, weight).add_(bias)


def packed_product(x: Tensor, weight: QuantizedMatrix) -> Tensor:
    width = weight.groups * weight.group_size
    # The place -1 finds a column of the padding.
    rows = F.pad(x, (0, width - x.shape[1])) if weight.order is None else F.pad(x, (0, 1))[:, weight.order]
    rows = round_tokens(rows.float()) if weight.narrow_inputs else rows.float()
    step = max(_WEIGHTS_AT_ONCE // width, len(x))
    parts = [F.linear(rows, widen(weight, slice(first, first + step))) for first in range(0, weight.outputs, step)]
    return torch.cat(parts, dim=1).to(x.dtype)


def round_tokens(x: Tensor) -> Tensor:
    """Each row as it is after a trip through FP8, with its largest value at the largest code."""
    largest = x.new_full((1,), LARGEST_CODE)  # a GPU would multiply by a number's reciprocal, and move ties
    scales = (x.abs().amax(dim=1, keepdim=True) / largest).clamp_(min=LEAST_SCALE)
    return (x * scales.reciprocal()).to(FP8).float() * scales


def widen(weight: QuantizedMatrix, outputs: slice = slice(None)) -> Tensor:
    """float32 `[out, place]`."""
    codes, scales = weight.codes[:, outputs].transpose(0, 1), weight.scales[:, outputs].transpose(0, 1).float()
    if weight.is_fp8:
        # A cast is done a value at a time. With the sign kept on top, these bits are a float16 of 1/256 the value.
        halves = codes.view(torch.int8).to(torch.int16, memory_format=torch.contiguous_format)
        return (
            halves.bitwise_left_shift_(7)
            .bitwise_and_(~0x4000)
            .view(torch.float16)
            .float()
            .mul_(256 * scales)
            .flatten(1)
        )
    return torch.cat([codes & 15, codes >> 4], dim=2).float().sub_(scales[..., 1:]).mul_(scales[..., :1]).flatten(1)
