"""What a computing group of `packed_hopper` does with a tile's inputs: float32 sums, `[channel, token]`."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.hopper import ROWS, Ring
from disagg.kernels.gpu.unpack import LEAST_SCALE, centred, scale_and_zero

SIZE = gl.constexpr(128)  # of a group of inputs
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# The bits of 1.5 * 2^23. Within 2^22 of that, adding an integer to a float's bits adds it to the float.
_FLOAT_OF_UNITS = gl.constexpr(0x4B400000)
_MOST_GROUPS = gl.constexpr(2**22 // (128 * 127 * 16))


class Sizes(NamedTuple):
    width: int  # of the output
    columns: int  # tiles across it
    groups: int  # of inputs
    scales: int  # of each channel
    picks_a_row: int  # of the input


class Shared(NamedTuple):
    inputs: gl.shared_memory_descriptor
    codes: gl.shared_memory_descriptor  # two for each stage, as the copy engine writes them
    scales: gl.shared_memory_descriptor  # likewise, in words
    ring: Ring
    order: gl.shared_memory_descriptor  # for each computing group: the other has issued its FP8 products


@gluon.jit
def _codes(shared: Shared, stage: gl.tensor, HALF: gl.constexpr) -> gl.shared_memory_descriptor:
    BYTES: gl.constexpr = shared.codes.shape[3]
    layout: gl.constexpr = gl.NVMMASharedLayout(BYTES, 8)
    return shared.codes.index(2 * stage + HALF)._reinterpret(shared.codes.dtype, [ROWS, BYTES], layout)


@gluon.jit
def _words(shared: Shared, stage: gl.tensor, HALF: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return shared.scales.index(2 * stage + HALF)._reinterpret(gl.int32, [ROWS], PLAIN).load(gl.SliceLayout(1, layout))


@gluon.jit
def _unpack(shared: Shared, stage: gl.tensor, MODEL: gl.constexpr, HALF: gl.constexpr, sums: gl.constexpr) -> gl.tuple:
    """4-bit codes less their zeros, and their scales."""
    DTYPE: gl.constexpr = shared.inputs.dtype
    operand: gl.constexpr = gl.DotOperandLayout(0, sums, 32 // DTYPE.primitive_bitwidth)
    scale, zero = scale_and_zero(_words(shared, stage, HALF, operand), MODEL)
    low, high = centred(_codes(shared, stage, HALF).load(operand), zero[:, None], DTYPE, True)
    codes = gl.join(low, high).permute(0, 2, 1).reshape(ROWS, SIZE)
    return gl.convert_layout(codes, operand, assert_trivial=True), scale


@gluon.jit
def fp8_sums(shared: Shared, first: gl.tensor, SIZES: gl.constexpr, HALF: gl.constexpr) -> gl.tensor:
    """From the `first` turn on, in units of the latest scale as in `unpack.accumulate`.

    The two groups take turns, or they would share the tensor cores and then both leave them idle.
    """
    TOKENS: gl.constexpr = shared.inputs.shape[1]
    layout: gl.constexpr = hopper.accumulator(TOKENS, 8)
    total = gl.zeros([ROWS, TOKENS], gl.float32, layout)
    unit = gl.full([ROWS], 1.0, gl.float32, gl.SliceLayout(1, layout))
    for turn in range(first, first + SIZES.groups):
        stage = hopper.when_full(shared.ring, turn)
        scale = _words(shared, stage, HALF, layout).to(gl.float32, bitcast=True)
        if SIZES.scales > 1:
            scale = gl.where(gl.abs(scale) < LEAST_SCALE, LEAST_SCALE, scale)
            total *= (unit / scale)[:, None]
        unit, inputs = scale, shared.inputs.index(stage).permute((1, 0))
        mbarrier.wait(shared.order.index(HALF), (turn & 1) ^ (1 - HALF))
        running = warpgroup_mma(_codes(shared, stage, HALF), inputs, total, is_async=True)
        mbarrier.arrive(shared.order.index(1 - HALF))
        total = warpgroup_mma_wait(0, deps=[running])
        hopper.mark_empty(shared.ring, turn)
    return total * unit[:, None]


@gluon.jit
def wide_sums(shared: Shared, first: gl.tensor, SIZES: gl.constexpr, HALF: gl.constexpr) -> gl.tensor:
    """Of 4-bit weights and 16-bit inputs."""
    TOKENS: gl.constexpr = shared.inputs.shape[1]
    layout: gl.constexpr = hopper.accumulator(TOKENS)
    total = hopper.zeros(TOKENS)
    for turn in range(first, first + SIZES.groups):
        stage = hopper.when_full(shared.ring, turn)
        codes, scale = _unpack(shared, stage, shared.inputs.dtype, HALF, layout)
        total = warpgroup_mma(codes * scale[:, None], shared.inputs.index(stage).permute((1, 0)), total)
        hopper.mark_empty(shared.ring, turn)
    return total


@gluon.jit
def integer_sums(
    shared: Shared, first: gl.tensor, SIZES: gl.constexpr, MODEL: gl.constexpr, HALF: gl.constexpr
) -> gl.tensor:
    """Of 4-bit weights and int8 inputs. The integer sums run on from group to group, in the last bits of a float.

    With `S[g]` those after group `g`, the sum of `scale[g] * (S[g] - S[g - 1])` is that of
    `S[g] * (scale[g] - scale[g + 1])`. So a group costs one instruction for each sum, and no conversion.
    """
    TOKENS: gl.constexpr = shared.inputs.shape[1]
    layout: gl.constexpr = hopper.accumulator(TOKENS, 8)
    total = gl.zeros([ROWS, TOKENS], gl.float32, layout)
    for start in range(0, SIZES.groups, _MOST_GROUPS):
        sums = gl.full([ROWS, TOKENS], _FLOAT_OF_UNITS, gl.int32, layout)
        before = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, layout))
        for turn in range(first + start, first + gl.minimum(start + _MOST_GROUPS, SIZES.groups)):
            stage = hopper.when_full(shared.ring, turn)
            codes, narrow = _unpack(shared, stage, MODEL, HALF, layout)
            scale = gl.convert_layout(narrow.to(gl.float32), before.type.layout, assert_trivial=True)
            total, before = total + sums.to(gl.float32, bitcast=True) * (before - scale)[:, None], scale
            sums = warpgroup_mma(codes, shared.inputs.index(stage).permute((1, 0)), sums)
            hopper.mark_empty(shared.ring, turn)
        total += sums.to(gl.float32, bitcast=True) * before[:, None]
    return total
