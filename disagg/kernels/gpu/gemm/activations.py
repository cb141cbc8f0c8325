"""Activations in the order and the type in which a quantised matrix takes them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from disagg.kernels.gpu.hardware import launch_early
from disagg.kernels.quantized import FP8, LARGEST_CODE, LEAST_SCALE, QuantizedMatrix

_VALUES_A_PROGRAM = 4096
LARGEST, _LEAST_SCALE = tl.constexpr(LARGEST_CODE), tl.constexpr(LEAST_SCALE)


@triton.jit(do_not_specialize=["count"])
def _prepare(
    x: tl.tensor,
    order: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: int,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COPIES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    # Spare rows repeat the last.
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1).to(tl.int64)[:, None]
    places = tl.arange(0, PADDED)[None, :]
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    source = x + row // COPIES * INPUTS
    if order is None:
        values = tl.load(source + places, places < INPUTS, 0.0)
    else:
        own = order if chosen is None else order + tl.load(chosen + row) * WIDTH
        inputs = tl.load(own + places, places < WIDTH, -1)
        values = tl.load(source + inputs, inputs >= 0, 0.0)
    if scales is not None:
        values = values.to(tl.float32)
        scale = tl.maximum(tl.div_rn(tl.max(tl.abs(values), 1, keep_dims=True), LARGEST), _LEAST_SCALE)
        tl.store(scales + row, scale)
        values = (values * tl.div_rn(1.0, scale)).to(tl.float8e4nv)
        if out.dtype.element_ty != tl.float8e4nv:
            values = values.to(tl.float16).to(tl.float32)
    tl.store(out + row * WIDTH + places, values.to(out.dtype.element_ty), places < WIDTH)


def prepare(x: Tensor, weight: QuantizedMatrix, chosen: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The rows, and their scales if they are now codes. Experts that each have an order get a row for each pick."""
    x = x.contiguous()
    if weight.order is None and not weight.narrow_inputs:
        return x, None
    count = len(x) if chosen is None or weight.order is None else chosen.numel()
    width, padded = weight.groups * weight.group_size, triton.next_power_of_2(weight.groups * weight.group_size)
    # An 8-bit product is at least 32 deep, which half of a group of 32 is not. Its codes go as floats.
    narrow = weight.narrow_inputs and (weight.is_fp8 or weight.group_size > 32)
    out = x.new_empty(count, width, dtype=FP8 if narrow else x.dtype)
    scales = x.new_empty(count, dtype=torch.float32) if weight.narrow_inputs else None
    rows = max(_VALUES_A_PROGRAM // padded, 1)
    _prepare[(triton.cdiv(count, rows),)](
        x, weight.order, chosen, out, scales, count, x.shape[1], width, padded, rows, count // len(x),
        num_warps=min(rows * padded // 1024, 16), **launch_early(x.device),
    )  # fmt: skip
    return out, scales
