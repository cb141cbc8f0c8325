"""Dense products with quantised weights."""

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from disagg.kernels.gpu.gemm.activations import prepare
from disagg.kernels.gpu.gemm.mainloop import (
    accumulate,
    centred,
    describe,
    groups_a_step,
    load_codes,
    load_scales,
    load_scales_and_zeros,
    variant_of,
    widen_fp8,
)
from disagg.kernels.gpu.gemm.tiles import MANY_TOKENS, large_tiling, locate, packed_tiling, size_class, splits
from disagg.kernels.gpu.hardware import launch_early
from disagg.kernels.gpu.tiles import Tiling, launch_largest
from disagg.kernels.interface import Layer
from disagg.kernels.quantized import QuantizedMatrix


@triton.jit(do_not_specialize=["tokens"])
def _packed_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    codes: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALES: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`out` is `[split, token, channel]`."""
    tile, column = locate(tl.program_id(0), tl.cdiv(tokens, ROWS), (OUTPUTS + COLUMNS - 1) // COLUMNS)
    rows, columns = (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64), column * COLUMNS + tl.arange(0, COLUMNS)
    real, channels = rows < tokens, columns if OUTPUTS % COLUMNS == 0 else columns % OUTPUTS
    split, parts = tl.program_id(1), tl.num_programs(1)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    total = accumulate(
        x + rows * INPUTS, real, codes, scales, channels, GROUPS // STEP * split // parts,
        GROUPS // STEP * (split + 1) // parts, INPUTS, OUTPUTS, SIZE, SCALES, STEP, STAGES, PTX,
    )  # fmt: skip
    if x_scales is not None:
        total *= tl.load(x_scales + rows, real, 0.0)[None, :]
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + channels).to(tl.float32), 0.0)[:, None]
    target = out + ((split * tokens + rows) * OUTPUTS)[None, :] + columns[:, None]
    tl.store(target, total, real[None, :] & (columns < OUTPUTS)[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _sum_splits(
    terms: tl.tensor,
    out: tl.tensor,
    tokens: int,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """In a fixed order, which atomic additions would not keep."""
    entries = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside, total = entries < tokens * OUTPUTS, tl.zeros([TILE], tl.float32)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    for split in tl.static_range(SPLITS):
        total += tl.load(terms + split * tokens * OUTPUTS + entries, inside, 0.0)
    tl.store(out + entries, total, inside)


@triton.jit
def _widen(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALES: tl.constexpr,
    PTX: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, columns = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS * COLUMNS + tl.arange(0, COLUMNS)
    tile = load_codes(codes, columns % OUTPUTS, group, OUTPUTS, SIZE)
    inputs, real = group * SIZE + tl.arange(0, tile.shape[1])[None, :], (columns < OUTPUTS)[:, None]
    target = out + columns[:, None].to(tl.int64) * INPUTS + inputs
    if codes.dtype.element_ty != tl.uint8:
        scale = load_scales(scales, columns % OUTPUTS, group, OUTPUTS, SCALES)
        tl.store(target, widen_fp8(tile) * scale, real & (inputs < INPUTS))
    else:
        scale, zero = load_scales_and_zeros(scales, columns % OUTPUTS, group, OUTPUTS, SCALES)
        low, high = centred(tile, zero, out.dtype.element_ty, PTX)
        tl.store(target, low * scale, real & (inputs < INPUTS))
        tl.store(target + SIZE // 2, high * scale, real & (inputs + SIZE // 2 < INPUTS))


def quantized_linear(weight: QuantizedMatrix, bias: Tensor | None = None) -> Layer:
    return partial(_product, weight=weight, bias=bias)


def _product(x: Tensor, weight: QuantizedMatrix, bias: Tensor | None) -> Tensor:
    rows, scales = prepare(x, weight)
    (tokens, inputs), outputs, size = rows.shape, weight.outputs, size_class(len(x))
    if large := large_tiling(weight, x, size):
        from disagg.kernels.gpu.gemm.quantized_hopper import large_product

        return large_product(rows, scales, weight, x.new_empty(tokens, outputs), large, bias)
    if size == MANY_TOKENS and scales is None:
        # Each tile of tokens would unpack every weight again. Once is cheaper, and cuBLAS is then as fast as ever.
        wide = x.new_empty(outputs, inputs)
        _widen[(weight.groups * triton.cdiv(outputs, 64),)](wide, **describe(weight), INPUTS=inputs, COLUMNS=64)
        return F.linear(rows, wide, bias)
    best = packed_tiling(weight, size, x.dtype)
    parts, out = splits(weight, size, best, x.device), x.new_empty(tokens, outputs)
    terms = out if parts == 1 else x.new_empty(parts, tokens, outputs, dtype=torch.float32)

    def launch(tiling: Tiling) -> None:
        _packed_product[(triton.cdiv(tokens, tiling.rows) * triton.cdiv(outputs, tiling.columns), parts)](
            rows, scales, bias, terms, tokens, **describe(weight), INPUTS=inputs,
            STEP=groups_a_step(weight, rows.dtype), STAGES=tiling.stages, ROWS=tiling.rows, COLUMNS=tiling.columns,
            **tiling.launch, **launch_early(x.device),
        )  # fmt: skip

    launch_largest(launch, best, (variant_of(weight), rows.dtype, terms.dtype, bias is None), "rows")
    if parts > 1:
        _sum_splits[(triton.cdiv(out.numel(), 512),)](terms, out, tokens, outputs, parts, 512, **launch_early(x.device))
    return out
