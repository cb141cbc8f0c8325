"""A consumer's main loop in `quantized_hopper`, which gives a tile's float32 accumulators, `[channel, token]`.

A tile's channels are in blocks of 64, which alternate between the two consumer warp groups.

The tensor cores keep about 14 bits of an FP8 sum and truncate what they add to it, so a long sum of terms with one sign
comes out too small. So in a long row, each group of inputs is summed separately and then added in float32. Short rows
are accumulated in place, which is 5% quicker. So are FP8 weights with one scale per channel, where it is 13% quicker.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.gemm.activations import TL_FP8_MAX
from disagg.kernels.gpu.gemm.fp4 import scale_codes, unpack_scales
from disagg.kernels.gpu.gemm.mainloop import FP8_CODE_UNIT, scale_and_zero, unpack_int4
from disagg.kernels.gpu.hopper import ROWS, Ring
from disagg.kernels.quantized import MIN_SCALE

GROUP_SIZE = gl.constexpr(128)  # inputs that share a scale

_MAX_GROUPS_IN_PLACE = gl.constexpr(16)
_SEPARATE_TOKENS = gl.constexpr(128)
_ROW_MAJOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
# Gives a scale, clamped away from 0, and its inverse. Triton's comparison and division take four times the
# instructions.
_INVERT = gl.constexpr(f"max.NaN.xorsign.abs.f32 $0, $2, {MIN_SCALE}; rcp.approx.ftz.f32 $1, $0;")


class Sizes(NamedTuple):
    width: int  # output channels
    columns: int  # tiles across the output channels
    inputs: int  # in a row, which may end within its last group
    groups: int  # groups of inputs
    scales: int  # scales for each channel
    fp4_blocks: int  # as in `QuantizedMatrix`
    outputs_per_row: int  # output rows for each input row
    token_scales: bool  # whether the tokens have scales. Without them, the largest FP8 code stands for 1


class Shared(NamedTuple):
    inputs: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor  # [stage, part, channel, byte]: two parts are the gate and the up projection
    scales: gl.shared_memory_descriptor  # [stage, part, run of channels, word]
    ring: Ring
    token_scales: gl.shared_memory_descriptor  # the tokens' scales, for two tiles
    token_scale_ring: Ring
    staging: gl.shared_memory_descriptor  # for each consumer's results


@gluon.jit
def _join_halves(first: gl.tensor, second: gl.tensor, operand: gl.constexpr) -> gl.tensor:
    weights = gl.join(first, second).permute(0, 2, 1).reshape(ROWS, GROUP_SIZE)
    return gl.convert_layout(weights, operand, assert_trivial=True)


@gluon.jit
def _fp4_weights(
    codes: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor, operand: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """`scales` is `[channel, block]`. A thread has codes in each block of its channels, and needs every scale."""
    pairs = codes.load(operand).reshape(ROWS, scales.shape[1], codes.shape[1] // scales.shape[1])
    first, second = unpack_scales(scales.load(gl.SliceLayout(2, pairs.type.layout)), DTYPE, True)
    first, second = scale_codes(pairs, first[:, :, None], second[:, :, None], DTYPE, True)
    return _join_halves(first.reshape(codes.shape), second.reshape(codes.shape), operand)


@gluon.jit
def _weights(
    shared: Shared,
    stage: gl.tensor,
    acc: gl.tensor,
    SIZES: gl.constexpr,
    MODEL_DTYPE: gl.constexpr,
    BLOCK: gl.constexpr,
) -> gl.tuple:
    """Load a block of weights as a tensor-core operand, with its scales. For 16-bit inputs it is already scaled."""
    DTYPE: gl.constexpr = shared.inputs.dtype
    BLOCKS: gl.constexpr = shared.codes.shape[1] * shared.codes.shape[2] // ROWS
    BYTES: gl.constexpr = shared.codes.shape[3]
    swizzled: gl.constexpr = gl.NVMMASharedLayout(BYTES, 8)
    by_channel: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    codes = hopper.reinterpret(shared.codes.index(stage), shared.codes.dtype, [BLOCKS, ROWS, BYTES], swizzled)
    codes = codes.index(BLOCK)
    operand: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 32 // DTYPE.primitive_bitwidth)
    if SIZES.fp4_blocks:
        words = hopper.reinterpret(shared.scales.index(stage), gl.uint16, [BLOCKS, ROWS, SIZES.fp4_blocks], _ROW_MAJOR)
    else:
        words = hopper.reinterpret(shared.scales.index(stage), gl.int32, [BLOCKS, ROWS], hopper.UNSWIZZLED)
    words = words.index(BLOCK)
    if SIZES.fp4_blocks:
        weights, scale = _fp4_weights(codes, words, operand, DTYPE), gl.full([ROWS], 1.0, gl.float32, by_channel)
    elif BYTES == GROUP_SIZE:
        weights, scale = codes, words.load(by_channel).to(gl.float32, bitcast=True)
    else:
        model_scale, zero = scale_and_zero(words.load(gl.SliceLayout(1, operand)), MODEL_DTYPE)
        low, high = unpack_int4(codes.load(operand), zero[:, None], DTYPE, True)
        weights = _join_halves(low, high, operand)
        scale = gl.convert_layout(model_scale.to(gl.float32), by_channel, assert_trivial=True)
        if DTYPE == MODEL_DTYPE:
            weights *= model_scale[:, None]
    return weights, scale[:, None]


@gluon.jit
def _add_separately(
    acc: gl.tensor, weights: gl.tensor, scale: gl.tensor, inputs: gl.shared_memory_descriptor
) -> gl.tensor:
    """Sum one group of inputs from 0 and add it to `acc`, for as many tokens at a time as fit in registers."""
    layout: gl.constexpr = acc.type.layout
    TOKENS: gl.constexpr = acc.shape[1]
    if TOKENS > _SEPARATE_TOKENS:
        first, second = gl.split(acc.reshape(ROWS, 2, _SEPARATE_TOKENS).permute(0, 2, 1))
        first = _add_separately(gl.convert_layout(first, layout), weights, scale, inputs.slice(0, _SEPARATE_TOKENS))
        inputs_left = inputs.slice(_SEPARATE_TOKENS, _SEPARATE_TOKENS)
        second = _add_separately(gl.convert_layout(second, layout), weights, scale, inputs_left)
        acc = gl.convert_layout(gl.join(first, second).permute(0, 2, 1).reshape(ROWS, TOKENS), layout)
    else:
        acc += scale * warpgroup_mma(weights, inputs.permute((1, 0)), gl.zeros_like(acc), use_acc=False)
    return acc


@gluon.jit
def _sum_separately(
    shared: Shared,
    first: gl.tensor,
    accs: gl.tuple,
    SIZES: gl.constexpr,
    MODEL_DTYPE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tuple:
    for group in range(SIZES.groups):
        stage = hopper.wait_full(shared.ring, first + group)
        added: gl.tuple = ()
        for block in gl.static_range(len(accs)):
            weights, scale = _weights(shared, stage, accs[block], SIZES, MODEL_DTYPE, 2 * block + CONSUMER)
            # Read from shared memory, they would make ptxas spill the accumulators.
            if shared.codes.shape[3] == GROUP_SIZE and len(accs) == 2:
                weights = weights.load(gl.DotOperandLayout(0, accs[block].type.layout, 4))
            added += (_add_separately(accs[block], weights, scale, shared.inputs.index(stage)),)
        accs = added
        hopper.mark_empty(shared.ring, first + group)
    return accs


@gluon.jit
def _add_in_place(
    shared: Shared,
    step: gl.tensor,
    accs: gl.tuple,
    units: gl.tuple | None,
    SIZES: gl.constexpr,
    MODEL_DTYPE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> gl.tuple:
    """Accumulate one group of inputs on the tensor cores.

    FP8 accumulators are kept in `units` of the latest scale. The first step has none yet.
    """
    stage = hopper.wait_full(shared.ring, step)
    inputs = shared.inputs.index(stage).permute((1, 0))
    running: gl.tuple = ()
    scales: gl.tuple = ()
    for block in gl.static_range(len(accs)):
        acc = accs[block]
        weights, scale = _weights(shared, stage, acc, SIZES, MODEL_DTYPE, 2 * block + CONSUMER)
        if inputs.dtype != MODEL_DTYPE and SIZES.scales > 1:
            scale, inverse = gl.inline_asm_elementwise(_INVERT, "=f,=f,f", [scale], (gl.float32, gl.float32), True, 1)
            if units is not None:
                acc *= units[block] * inverse
        running += (warpgroup_mma(weights, inputs, acc, use_acc=units is not None, is_async=True),)
        scales += (scale,)
    ended = warpgroup_mma_wait(0, deps=running)
    hopper.mark_empty(shared.ring, step)
    return ended if len(accs) > 1 else (ended,), scales


@gluon.jit
def accumulate(
    shared: Shared, done: gl.tensor, SIZES: gl.constexpr, MODEL_DTYPE: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """The accumulator of each of this consumer's blocks, for the tile after the `done` that it has finished."""
    TOKENS: gl.constexpr = shared.inputs.shape[1]
    BLOCKS: gl.constexpr = shared.codes.shape[1] * shared.codes.shape[2] // (2 * ROWS)
    BITS: gl.constexpr = shared.inputs.dtype.primitive_bitwidth
    INT4: gl.constexpr = shared.codes.shape[3] < GROUP_SIZE
    SEPARATELY: gl.constexpr = BITS == 8 and SIZES.groups > _MAX_GROUPS_IN_PLACE and (INT4 or SIZES.scales > 1)
    layout: gl.constexpr = hopper.accumulator(min(TOKENS, _SEPARATE_TOKENS) if SEPARATELY else TOKENS, BITS)
    first, accs = done * SIZES.groups, (gl.zeros([ROWS, TOKENS], gl.float32, layout),) * BLOCKS
    if SEPARATELY:
        accs, units = _sum_separately(shared, first, accs, SIZES, MODEL_DTYPE, CONSUMER), (1.0, 1.0)
    else:
        accs, units = _add_in_place(shared, first, accs, None, SIZES, MODEL_DTYPE, CONSUMER)
        for group in range(1, SIZES.groups):
            accs, units = _add_in_place(shared, first + group, accs, units, SIZES, MODEL_DTYPE, CONSUMER)
    if BITS == 8:
        CODES: gl.constexpr = (FP8_CODE_UNIT if INT4 else 1.0) / (1.0 if SIZES.token_scales else TL_FP8_MAX)
        token_scales = 1.0
        if SIZES.token_scales:
            scale_stage = hopper.wait_full(shared.token_scale_ring, done)
            token_scales = shared.token_scales.index(scale_stage).load(gl.SliceLayout(0, layout))[None, :]
            hopper.mark_empty(shared.token_scale_ring, done)
        scaled: gl.tuple = ()
        for block in gl.static_range(BLOCKS):
            scaled += (accs[block] * (units[block] * CODES) * token_scales,)
        accs = scaled
    return accs
