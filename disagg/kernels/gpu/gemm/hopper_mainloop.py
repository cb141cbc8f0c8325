"""What a computing group of `packed_hopper` does with a tile's inputs: float32 sums, `[channel, token]`.

A tile's channels are in blocks of 64, which alternate between the two groups.

The tensor cores keep some 14 bits of an FP8 sum and cut what they add to it, so a long sum of terms with one sign falls
short. Each group of a long row is therefore summed apart. Short rows are summed in place, which is 5% quicker, and so
are FP8 weights with one scale a channel, for which it is 13% quicker.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.gemm.activations import LARGEST
from disagg.kernels.gpu.gemm.mainloop import FP8_CODE_UNIT, centred, scale_and_zero
from disagg.kernels.gpu.hopper import ROWS, Ring
from disagg.kernels.quantized import LEAST_SCALE

SIZE = gl.constexpr(128)  # of a group of inputs
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

_MOST_GROUPS_IN_PLACE = gl.constexpr(16)
_TOKENS_APART = gl.constexpr(128)
# A scale kept away from 0, and its inverse. Triton's comparison and division take four times the instructions.
_INVERT = gl.constexpr(f"max.NaN.xorsign.abs.f32 $0, $2, {LEAST_SCALE}; rcp.approx.ftz.f32 $1, $0;")


class Sizes(NamedTuple):
    width: int  # of the output
    columns: int  # tiles across it
    groups: int  # of inputs
    scales: int  # of each channel
    picks_a_row: int  # of the input
    factors: bool  # whether its tokens have scales. Without them, the largest FP8 code stands for 1


class Shared(NamedTuple):
    inputs: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor  # [stage, part, channel, byte]: the parts are gates, and what they gate
    scales: gl.shared_memory_descriptor  # [stage, part, channel], in words
    ring: Ring
    factors: gl.shared_memory_descriptor  # the tokens' scales, for two tiles
    factor_ring: Ring
    staging: gl.shared_memory_descriptor  # for each group's results


@gluon.jit
def _weights(shared: Shared, stage: gl.tensor, total: gl.tensor, MODEL: gl.constexpr, BLOCK: gl.constexpr) -> gl.tuple:
    """A block as the tensor cores take it, and its scales. Beside 16-bit inputs those are applied already."""
    DTYPE: gl.constexpr = shared.inputs.dtype
    BLOCKS: gl.constexpr = shared.codes.shape[1] * shared.codes.shape[2] // ROWS
    BYTES: gl.constexpr = shared.codes.shape[3]
    swizzled: gl.constexpr = gl.NVMMASharedLayout(BYTES, 8)
    by_channel: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    codes = hopper.reinterpret(shared.codes.index(stage), shared.codes.dtype, [BLOCKS, ROWS, BYTES], swizzled)
    codes = codes.index(BLOCK)
    words = hopper.reinterpret(shared.scales.index(stage), gl.int32, [BLOCKS, ROWS], PLAIN).index(BLOCK)
    if BYTES == SIZE:
        weights, scale = codes, words.load(by_channel).to(gl.float32, bitcast=True)
    else:
        operand: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 32 // DTYPE.primitive_bitwidth)
        narrow, zero = scale_and_zero(words.load(gl.SliceLayout(1, operand)), MODEL)
        low, high = centred(codes.load(operand), zero[:, None], DTYPE, True)
        weights = gl.join(low, high).permute(0, 2, 1).reshape(ROWS, SIZE)
        weights = gl.convert_layout(weights, operand, assert_trivial=True)
        scale = gl.convert_layout(narrow.to(gl.float32), by_channel, assert_trivial=True)
        if DTYPE == MODEL:
            weights *= narrow[:, None]
    return weights, scale[:, None]


@gluon.jit
def _add_apart(
    total: gl.tensor, weights: gl.tensor, scale: gl.tensor, inputs: gl.shared_memory_descriptor
) -> gl.tensor:
    """A group's sums start at 0, for as many tokens at a time as the registers hold beside the totals."""
    layout: gl.constexpr = total.type.layout
    TOKENS: gl.constexpr = total.shape[1]
    if TOKENS > _TOKENS_APART:
        first, second = gl.split(total.reshape(ROWS, 2, _TOKENS_APART).permute(0, 2, 1))
        first = _add_apart(gl.convert_layout(first, layout), weights, scale, inputs.slice(0, _TOKENS_APART))
        inputs_left = inputs.slice(_TOKENS_APART, _TOKENS_APART)
        second = _add_apart(gl.convert_layout(second, layout), weights, scale, inputs_left)
        total = gl.convert_layout(gl.join(first, second).permute(0, 2, 1).reshape(ROWS, TOKENS), layout)
    else:
        total += scale * warpgroup_mma(weights, inputs.permute((1, 0)), gl.zeros_like(total), use_acc=False)
    return total


@gluon.jit
def _sums_apart(
    shared: Shared, first: gl.tensor, totals: gl.tuple, SIZES: gl.constexpr, MODEL: gl.constexpr, HALF: gl.constexpr
) -> gl.tuple:
    for group in range(SIZES.groups):
        stage = hopper.when_full(shared.ring, first + group)
        added: gl.tuple = ()
        for block in gl.static_range(len(totals)):
            weights, scale = _weights(shared, stage, totals[block], MODEL, 2 * block + HALF)
            if shared.codes.shape[3] == SIZE and len(totals) == 2:  # read in place, they make ptxas spill the totals
                weights = weights.load(gl.DotOperandLayout(0, totals[block].type.layout, 4))
            added += (_add_apart(totals[block], weights, scale, shared.inputs.index(stage)),)
        totals = added
        hopper.mark_empty(shared.ring, first + group)
    return totals


@gluon.jit
def _add_in_place(
    shared: Shared,
    turn: gl.tensor,
    totals: gl.tuple,
    units: gl.tuple | None,
    SIZES: gl.constexpr,
    MODEL: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.tuple:
    """FP8 sums are in `units` of the latest scale, of which the first turn has none."""
    stage = hopper.when_full(shared.ring, turn)
    inputs = shared.inputs.index(stage).permute((1, 0))
    running: gl.tuple = ()
    scales: gl.tuple = ()
    for block in gl.static_range(len(totals)):
        total = totals[block]
        weights, scale = _weights(shared, stage, total, MODEL, 2 * block + HALF)
        if inputs.dtype != MODEL and SIZES.scales > 1:
            scale, inverse = gl.inline_asm_elementwise(_INVERT, "=f,=f,f", [scale], (gl.float32, gl.float32), True, 1)
            if units is not None:
                total *= units[block] * inverse
        running += (warpgroup_mma(weights, inputs, total, use_acc=units is not None, is_async=True),)
        scales += (scale,)
    ended = warpgroup_mma_wait(0, deps=running)
    hopper.mark_empty(shared.ring, turn)
    return ended if len(totals) > 1 else (ended,), scales


@gluon.jit
def sums(shared: Shared, done: gl.tensor, SIZES: gl.constexpr, MODEL: gl.constexpr, HALF: gl.constexpr) -> gl.tuple:
    """For each of this group's blocks, in the tile that follows so many `done` ones."""
    TOKENS: gl.constexpr = shared.inputs.shape[1]
    BLOCKS: gl.constexpr = shared.codes.shape[1] * shared.codes.shape[2] // (2 * ROWS)
    BITS: gl.constexpr = shared.inputs.dtype.primitive_bitwidth
    UNPACKED: gl.constexpr = shared.codes.shape[3] < SIZE
    APART: gl.constexpr = BITS == 8 and SIZES.groups > _MOST_GROUPS_IN_PLACE and (UNPACKED or SIZES.scales > 1)
    layout: gl.constexpr = hopper.accumulator(min(TOKENS, _TOKENS_APART) if APART else TOKENS, BITS)
    first, totals = done * SIZES.groups, (gl.zeros([ROWS, TOKENS], gl.float32, layout),) * BLOCKS
    if APART:
        totals, units = _sums_apart(shared, first, totals, SIZES, MODEL, HALF), (1.0, 1.0)
    else:
        totals, units = _add_in_place(shared, first, totals, None, SIZES, MODEL, HALF)
        for group in range(1, SIZES.groups):
            totals, units = _add_in_place(shared, first + group, totals, units, SIZES, MODEL, HALF)
    if BITS == 8:
        CODES: gl.constexpr = (FP8_CODE_UNIT if UNPACKED else 1.0) / (1.0 if SIZES.factors else LARGEST)
        factors = 1.0
        if SIZES.factors:
            slot = hopper.when_full(shared.factor_ring, done)
            factors = shared.factors.index(slot).load(gl.SliceLayout(0, layout))[None, :]
            hopper.mark_empty(shared.factor_ring, done)
        scaled: gl.tuple = ()
        for block in gl.static_range(BLOCKS):
            scaled += (totals[block] * (units[block] * CODES) * factors,)
        totals = scaled
    return totals
