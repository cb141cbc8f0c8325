"""What a computing group of `packed_hopper` does with a tile's inputs: float32 sums, `[channel, token]`.

A tile's channels are in blocks of 64, which alternate between the two groups.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.hopper import ROWS, Ring
from disagg.kernels.gpu.unpack import FP8_CODE_UNIT, centred, rescale, scale_and_zero

SIZE = gl.constexpr(128)  # of a group of inputs
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Sizes(NamedTuple):
    width: int  # of the output
    columns: int  # tiles across it
    groups: int  # of inputs
    scales: int  # of each channel
    picks_a_row: int  # of the input


class Shared(NamedTuple):
    inputs: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor  # [stage, part, channel, byte]: the parts are gates, and what they gate
    scales: gl.shared_memory_descriptor  # [stage, part, channel], in words
    ring: Ring
    factors: gl.shared_memory_descriptor  # the tokens' scales, for two tiles
    factor_ring: Ring
    staging: gl.shared_memory_descriptor  # for each group's results


@gluon.jit
def _start_product(
    shared: Shared,
    stage: gl.tensor,
    total: gl.tensor,
    unit: gl.tensor,
    SIZES: gl.constexpr,
    MODEL: gl.constexpr,
    BLOCK: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """With FP8 inputs, the sums are in units of the latest scale, which is returned beside them."""
    DTYPE: gl.constexpr = shared.inputs.dtype
    BLOCKS: gl.constexpr = shared.codes.shape[1] * shared.codes.shape[2] // ROWS
    BYTES: gl.constexpr = shared.codes.shape[3]
    swizzled: gl.constexpr = gl.NVMMASharedLayout(BYTES, 8)
    codes = shared.codes.index(stage)._reinterpret(shared.codes.dtype, [BLOCKS, ROWS, BYTES], swizzled).index(BLOCK)
    words = shared.scales.index(stage)._reinterpret(gl.int32, [BLOCKS, ROWS], PLAIN).index(BLOCK)
    if BYTES == SIZE:
        weights, scale = codes, words.load(unit.type.layout).to(gl.float32, bitcast=True)
    else:
        operand: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 32 // DTYPE.primitive_bitwidth)
        narrow, zero = scale_and_zero(words.load(gl.SliceLayout(1, operand)), MODEL)
        low, high = centred(codes.load(operand), zero[:, None], DTYPE, True)
        weights = gl.join(low, high).permute(0, 2, 1).reshape(ROWS, SIZE)
        weights = gl.convert_layout(weights, operand, assert_trivial=True)
        scale = gl.convert_layout(narrow.to(gl.float32), unit.type.layout, assert_trivial=True)
        if DTYPE == MODEL:
            weights *= narrow[:, None]
    if DTYPE != MODEL and SIZES.scales > 1:
        factor, scale = rescale(unit, scale, True)
        if not FIRST:
            total *= factor[:, None]
    inputs = shared.inputs.index(stage).permute((1, 0))
    return warpgroup_mma(weights, inputs, total, use_acc=not FIRST, is_async=True), scale


@gluon.jit
def _take_turn(
    shared: Shared,
    turn: gl.tensor,
    totals: gl.tuple,
    units: gl.tuple,
    SIZES: gl.constexpr,
    MODEL: gl.constexpr,
    HALF: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    stage = hopper.when_full(shared.ring, turn)
    total, unit = _start_product(shared, stage, totals[0], units[0], SIZES, MODEL, HALF, FIRST)
    if len(totals) == 1:
        totals, units = (warpgroup_mma_wait(0, deps=[total]),), (unit,)
    else:
        other, its_unit = _start_product(shared, stage, totals[1], units[1], SIZES, MODEL, HALF + 2, FIRST)
        totals, units = warpgroup_mma_wait(0, deps=[total, other]), (unit, its_unit)
    hopper.mark_empty(shared.ring, turn)
    return totals, units


@gluon.jit
def sums(shared: Shared, done: gl.tensor, SIZES: gl.constexpr, MODEL: gl.constexpr, HALF: gl.constexpr) -> gl.tuple:
    """For each of this group's blocks, in the tile that follows so many `done` ones."""
    TOKENS: gl.constexpr = shared.inputs.shape[1]
    BLOCKS: gl.constexpr = shared.codes.shape[1] * shared.codes.shape[2] // (2 * ROWS)
    layout: gl.constexpr = hopper.accumulator(TOKENS, shared.inputs.dtype.primitive_bitwidth)
    totals = (gl.zeros([ROWS, TOKENS], gl.float32, layout),) * BLOCKS
    units = (gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, layout)),) * BLOCKS
    totals, units = _take_turn(shared, done * SIZES.groups, totals, units, SIZES, MODEL, HALF, True)
    for group in range(1, SIZES.groups):
        totals, units = _take_turn(shared, done * SIZES.groups + group, totals, units, SIZES, MODEL, HALF, False)
    if shared.inputs.dtype != MODEL:
        CODE: gl.constexpr = 1.0 if shared.codes.shape[3] == SIZE else FP8_CODE_UNIT
        factors = shared.factors.index(hopper.when_full(shared.factor_ring, done)).load(gl.SliceLayout(0, layout))
        scaled: gl.tuple = ()
        for block in gl.static_range(BLOCKS):
            scaled += (totals[block] * (units[block] * CODE)[:, None] * factors[None, :],)
        totals = scaled
        hopper.mark_empty(shared.factor_ring, done)
    return totals
