"""Turns FP4 codes and their scales into 16-bit weights, in registers. `kernels/fp4.py` describes their bits."""

import triton
import triton.language as tl

from disagg.kernels import fp4

CODE_UNIT = tl.constexpr(fp4.CODE_UNIT)


def _unpacking(first: tuple[int, int], second: tuple[int, int], mask: int) -> str:
    """PTX that converts two bytes. For each code of a byte, it is given how far to move the sign and the magnitude.

    One multiplication makes a copy of the code at both distances, and `mask` keeps the right bits of each copy.
    """
    lines = ["{", ".reg .b32 pair, code;", "cvt.u32.u16 pair, $2;", "prmt.b32 pair, pair, 0, 0x4140;"]
    for result, (bits, shifts) in enumerate(((0x8E, first), (0x71, second))):
        factor = 1 << shifts[0] | 1 << shifts[1]
        lines.append(f"and.b32 code, pair, {bits * 0x10001:#x}; mul.lo.u32 code, code, {factor:#x};")
        lines.append(f"and.b32 ${result}, code, {mask * 0x10001:#x};")
    return "\n".join([*lines, "}"])


_TO_FLOAT16 = tl.constexpr(_unpacking((8, 8), (15, 5), 0x8E00))
# As a bfloat16, a code is 2**-112 times what it is as a float16. Its scale is made larger by as much.
_TO_BFLOAT16 = tl.constexpr(_unpacking((8, 5), (15, 2), 0x81C0))
_BFLOAT16_SCALE_BIAS = (127 - 15 + 112) << 7
_SCALES_TO_BFLOAT16 = tl.constexpr(f"""{{
.reg .b32 pair;
cvt.u32.u16 pair, $2;
prmt.b32 pair, pair, 0, 0x4140;
mad.lo.u32 pair, pair, 16, {_BFLOAT16_SCALE_BIAS * 0x10001:#x};
mov.b32 {{$0, $1}}, pair;
}}""")


@triton.jit
def unpack_codes(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each byte's first code and its second, in float16 and times `CODE_UNIT`."""
    wide = pairs.to(tl.uint16)
    first, second = (wide & 0x8E) << 8, wide << 15 | (wide & 0x70) << 5
    return first.to(tl.float16, bitcast=True), second.to(tl.float16, bitcast=True)


@triton.jit
def unpack_scale(words: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """One byte of each word, as a float16."""
    return ((words >> 8 * BYTE & 0xFF) << 7).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _spread(scales: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The scale of each `[channel, input]` in one half of a group, from that of each `[channel, block]`.

    It only broadcasts and reshapes. With anything else, Triton would pass the weights through shared memory.
    """
    CHANNELS: tl.constexpr = scales.shape[0]
    return scales[:, :, None].broadcast_to(CHANNELS, scales.shape[1], WIDTH // scales.shape[1]).reshape(CHANNELS, WIDTH)


@triton.jit
def unpack_scales(words: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two scales in each 16-bit word, in the form that `scale_codes` takes."""
    if PTX and tl.bfloat16 == DTYPE:
        first, second = tl.inline_asm_elementwise(
            _SCALES_TO_BFLOAT16, "=h,=h,h", [words], (tl.int16, tl.int16), True, 1
        )
        first, second = first.to(DTYPE, bitcast=True), second.to(DTYPE, bitcast=True)
    else:
        first, second = unpack_scale(words, 0), unpack_scale(words, 1)
    return first, second


@triton.jit
def scale_codes(
    pairs: tl.tensor, first_scales: tl.tensor, second_scales: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each byte's two weights, exactly, but times `CODE_UNIT` and without their outputs' scales."""
    if PTX:
        code: tl.constexpr = _TO_BFLOAT16 if tl.bfloat16 == DTYPE else _TO_FLOAT16
        first, second = tl.inline_asm_elementwise(code, "=r,=r,h", [pairs], (tl.int16, tl.int16), True, 2)
        first, second = first.to(first_scales.dtype, bitcast=True), second.to(first_scales.dtype, bitcast=True)
    else:
        first, second = unpack_codes(pairs)
    return (first * first_scales).to(DTYPE), (second * second_scales).to(DTYPE)


@triton.jit
def dequantize_fp4(
    pairs: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    BLOCKS: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of a group's weights, as `scale_codes` gives them.

    Each half has so many `BLOCKS`, and `rows` index the scales by group and channel together.
    """
    words = tl.load(scales.to(tl.pointer_type(tl.uint16)) + (rows[:, None] * BLOCKS + tl.arange(0, BLOCKS)[None, :]))
    first, second = unpack_scales(words, DTYPE, PTX)
    return scale_codes(pairs, _spread(first, pairs.shape[1]), _spread(second, pairs.shape[1]), DTYPE, PTX)
