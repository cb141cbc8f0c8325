"""Norms, permutes and quantises activations into the form that a quantised matrix takes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.interface import Normed, Rows, as_tensor
from disagg.kernels.quantized import FP8, FP8_MAX, MIN_SCALE, QuantizedMatrix

_VALUES_PER_PROGRAM = 4096
TL_FP8_MAX, _MIN_SCALE = tl.constexpr(FP8_MAX), tl.constexpr(MIN_SCALE)


@triton.jit
def quantization_scale(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.div_rn(largest, TL_FP8_MAX), _MIN_SCALE)


@triton.jit(do_not_specialize=["count"])
def _prepare(
    x: tl.tensor,
    norm: tl.tuple,
    order: tl.tensor,
    topk_ids: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: int,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COPIES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`norm` is (residual, gain, epsilon, normed, new residual), and has no gain if there is nothing to norm."""
    # Rows past the end repeat the last row.
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1).to(tl.int64)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    if norm[1] is not None:
        gain = tl.load(norm[1] + columns, columns < INPUTS, 0.0)
    wait_for_earlier_kernels(USE_PDL)
    source = x + row // COPIES * INPUTS
    if order is None:
        values = tl.load(source + columns, columns < INPUTS, 0.0)
        if norm[0] is not None:
            values += tl.load(norm[0] + row * INPUTS + columns, columns < INPUTS, 0.0)
            tl.store(norm[4] + row * INPUTS + columns, values, columns < INPUTS)
        if norm[1] is not None:
            upcast = values.to(tl.float32)
            inverse_rms = tl.rsqrt(tl.sum(upcast * upcast, 1, keep_dims=True) / INPUTS + norm[2])
            values = (upcast * inverse_rms * gain).to(values.dtype)
            tl.store(norm[3] + row * INPUTS + columns, values, columns < INPUTS)
    else:
        expert_order = order if topk_ids is None else order + tl.maximum(tl.load(topk_ids + row), 0) * WIDTH
        inputs = tl.load(expert_order + columns, columns < WIDTH, -1)
        values = tl.load(source + inputs, inputs >= 0, 0.0)
    if scales is not None:
        values = values.to(tl.float32)
        scale = quantization_scale(tl.max(tl.abs(values), 1, keep_dims=True))
        tl.store(scales + row, scale)
        values = (values * tl.div_rn(1.0, scale)).to(tl.float8e4nv)
        if out.dtype.element_ty != tl.float8e4nv:
            values = values.to(tl.float16).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), columns < WIDTH)


def take_norm(x: Rows, is_wanted: bool = True) -> tuple[Tensor, tuple[Any, ...]]:
    """Take over a norm that is still to be computed. Return its input, and the `norm` argument of a kernel."""
    if is_wanted and isinstance(x, Normed) and x.is_pending:
        return x.x, (x.residual, *x.norm, *x.make_results())
    return as_tensor(x), (None,) * 5


def prepare(x: Rows, weight: QuantizedMatrix, topk_ids: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Return the rows for a quantised GEMM, and their scales if they were quantised.

    If each expert has its own order of inputs, a token gets one row for each of its experts.
    """
    x, norm = take_norm(x, weight.order is None and weight.quantize_inputs)
    x = x.contiguous()
    if weight.order is None and not weight.quantize_inputs:
        return x, None
    count = len(x) if topk_ids is None or weight.order is None else topk_ids.numel()
    width, padded = weight.groups * weight.group_size, triton.next_power_of_2(weight.groups * weight.group_size)
    # An FP8 matmul is at least 32 deep, and half of a group of 32 is only 16. For such weights, the activations' codes
    # are stored in the model's type.
    as_fp8 = weight.quantize_inputs and (weight.is_fp8 or weight.group_size > 32)
    out = x.new_empty(count, width, dtype=FP8 if as_fp8 else x.dtype)
    scales = x.new_empty(count, dtype=torch.float32) if weight.quantize_inputs else None
    rows = max(_VALUES_PER_PROGRAM // padded, 1)
    _prepare[(triton.cdiv(count, rows),)](
        x, norm, weight.order, topk_ids, out, scales, count, x.shape[1], width, padded, rows, count // len(x),
        num_warps=min(rows * padded // 1024, 16), **pdl_arguments(x.device),
    )  # fmt: skip
    return out, scales
