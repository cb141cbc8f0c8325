"""The inner loop of every product with quantised weights.

Weights are the left operand, `[channel, input]`, and tokens the right. Hopper takes only the left one from registers,
where codes are unpacked, and it needs 64 rows of that one but few columns of the other, which suits a decode step.
"""

import math
from collections.abc import Hashable
from typing import Any

import torch
import triton
import triton.language as tl

from disagg.kernels.gpu.attention.softmax import product
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.quantized import QuantizedMatrix

# Triton would work on one byte at a time, and convert each on a slow unit. These take two or four at once.
# A code in the low bits of 128 in bfloat16, or of 1024 in float16, is that number plus the code. 0xEA is `a & b | c`.
_TO_FLOATS = """{
.reg .b32 low, high;
cvt.u32.u16 low, $2;
prmt.b32 low, low, 0, 0x4140;
shr.u32 high, low, 4;
lop3.b32 $0, low, 0x000F000F, TOP, 0xEA;
lop3.b32 $1, high, 0x000F000F, TOP, 0xEA;
}"""
TO_BFLOAT16, TO_FLOAT16 = (tl.constexpr(_TO_FLOATS.replace("TOP", top)) for top in ("0x43004300", "0x64006400"))
# In e4m3, a byte of up to 16 is that number over 512, and its top bit is the sign. $3 has the zero in each byte.
FP8_CODE_UNIT = tl.constexpr(512.0)
_TO_FP8 = tl.constexpr("""{
.reg .b32 low, high, above, low_sign, high_sign;
and.b32 low, $2, 0x0F0F0F0F;
shr.u32 high, $2, 4;
and.b32 high, high, 0x0F0F0F0F;
add.u32 above, $3, 0x7F7F7F7F;
sub.u32 low_sign, above, low;
sub.u32 high_sign, above, high;
vabsdiff4.u32.u32.u32 low, low, $3, $3;
vabsdiff4.u32.u32.u32 high, high, $3, $3;
lop3.b32 $0, low_sign, 0x80808080, low, 0xEA;
lop3.b32 $1, high_sign, 0x80808080, high, 0xEA;
}""")
_SPREAD_LOW_BYTE = tl.constexpr("mov.b32 $0, {$1, $1}; prmt.b32 $0, $0, 0, 0;")


def describe(weight: QuantizedMatrix) -> dict[str, Any]:
    """The arguments by which a kernel is given a matrix."""
    # Triton refuses FP8 tensors on a GPU that has no such type, so there `widen_fp8` is given their bytes.
    as_bytes = weight.is_fp8 and not hardware(weight.codes.device).has_fp8
    return {
        "codes": weight.codes.view(torch.int8) if as_bytes else weight.codes,
        "scales": weight.scales,
        "OUTPUTS": weight.outputs,
        "GROUPS": weight.groups,
        "SIZE": weight.group_size,
        "SCALES": weight.scales.shape[-3],
        "PTX": not triton.knobs.runtime.interpret,
    }


def variant_of(weight: QuantizedMatrix) -> Hashable:
    """All that a kernel's use of shared memory may depend on, of a matrix."""
    return weight.codes.device, weight.codes.dtype, weight.codes.shape, weight.scales.shape, weight.narrow_inputs


def groups_a_step(weight: QuantizedMatrix, dtype: torch.dtype) -> int:
    """Small groups are taken several at a time, so that they do not each pay for a turn of the pipeline."""
    return math.gcd(128 // weight.group_size, weight.groups) if dtype.itemsize <= 2 else 1


@triton.jit
def widen_fp8(codes: tl.tensor) -> tl.tensor:
    """To float32, by way of float16: a conversion straight to bfloat16 takes a slow unit."""
    if codes.dtype == tl.int8:  # with the sign kept on top, these bits are a float16 of 1/256 of the value
        halves = ((codes.to(tl.int16) << 7) & -0x4001).to(tl.float16, bitcast=True) * 256
    else:
        halves = codes.to(tl.float16)
    return halves.to(tl.float32)


@triton.jit
def centred(bytes: tl.tensor, zero: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high halves of bytes, less the zero. That is exact in any type. FP8 is in `FP8_CODE_UNIT`s."""
    if not PTX or tl.float32 == zero.dtype:
        UNIT: tl.constexpr = FP8_CODE_UNIT if DTYPE.is_fp8() else 1.0
        low, high, zero = (bytes & 15).to(tl.float32), (bytes >> 4).to(tl.float32), zero.to(tl.float32)
        low, high = ((low - zero) / UNIT).to(DTYPE), ((high - zero) / UNIT).to(DTYPE)
    else:
        lift = zero + (128.0 if tl.bfloat16 == zero.dtype else 1024.0)
        if DTYPE.is_fp8():
            zeros = tl.inline_asm_elementwise(_SPREAD_LOW_BYTE, "=r,h", [lift], tl.uint32, True, 1)
            codes = tl.inline_asm_elementwise(_TO_FP8, "=r,=r,r,r,r,r,r", [bytes, zeros], (tl.int8, tl.int8), True, 4)
            low, high = codes[0].to(DTYPE, bitcast=True), codes[1].to(DTYPE, bitcast=True)
        else:
            code: tl.constexpr = TO_BFLOAT16 if tl.bfloat16 == DTYPE else TO_FLOAT16
            low, high = tl.inline_asm_elementwise(code, "=r,=r,h", [bytes], (tl.int16, tl.int16), True, 2)
            low, high = low.to(DTYPE, bitcast=True) - lift, high.to(DTYPE, bitcast=True) - lift
    return low, high


@triton.jit
def load_codes(
    codes: tl.tensor, channels: tl.tensor, group: tl.tensor, OUTPUTS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    BYTES: tl.constexpr = SIZE // 2 if codes.dtype.element_ty == tl.uint8 else SIZE
    return tl.load(codes + group * (OUTPUTS * BYTES) + (channels[:, None] * BYTES + tl.arange(0, BYTES)[None, :]))


@triton.jit
def load_scales(
    scales: tl.tensor, channels: tl.tensor, group: tl.tensor, OUTPUTS: tl.constexpr, SCALES: tl.constexpr
) -> tl.tensor:
    """Of FP8 weights, `[channel, 1]`."""
    return tl.load(scales + (channels + group * OUTPUTS if SCALES > 1 else channels))[:, None]


@triton.jit
def load_scales_and_zeros(
    pairs: tl.tensor, channels: tl.tensor, group: tl.tensor, OUTPUTS: tl.constexpr, SCALES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of 4-bit weights. A pair is read as one word."""
    DTYPE: tl.constexpr = pairs.dtype.element_ty
    WORD: tl.constexpr = tl.uint64 if tl.float32 == DTYPE else tl.uint32
    return scale_and_zero(load_scales(pairs.to(tl.pointer_type(WORD)), channels, group, OUTPUTS, SCALES), DTYPE)


@triton.jit
def scale_and_zero(words: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    HALF: tl.constexpr = tl.uint32 if tl.float32 == DTYPE else tl.uint16
    scale, zero = words.to(HALF), (words >> DTYPE.primitive_bitwidth).to(HALF)
    return scale.to(DTYPE, bitcast=True), zero.to(DTYPE, bitcast=True)


@triton.jit
def _load_inputs(
    rows: tl.tensor, real: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, INPUTS: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    inputs = first + tl.arange(0, COUNT)[:, None]
    return tl.load(rows[None, :] + inputs, real[None, :] if EVEN else real[None, :] & (inputs < INPUTS), 0.0)


@triton.jit
def accumulate(
    rows: tl.tensor,
    real: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    channels: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALES: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """float32 `[channel, token]`, over steps of `STEP` groups. `rows` point to tokens, if they are `real`."""
    DTYPE: tl.constexpr = rows.dtype.element_ty
    EVEN: tl.constexpr = INPUTS % SIZE == 0
    total = tl.zeros([channels.shape[0], rows.shape[0]], tl.float32)
    tl.assume(first_step < end_step)  # a path around the loop would have ptxas wait for each of its products
    # Only a loop that names its stages has its scales fetched ahead too.
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        for part in tl.static_range(STEP):
            group = step * STEP + part
            tile = load_codes(codes, channels, group, OUTPUTS, SIZE)
            if codes.dtype.element_ty != tl.uint8:
                inputs = _load_inputs(rows, real, group * SIZE, SIZE, INPUTS, EVEN)
                if tile.dtype != DTYPE:
                    tile = widen_fp8(tile)
                if SCALES == 1:
                    total = product(tile.to(DTYPE), inputs, total)
                elif DTYPE.is_fp8() or rows.shape[0] < SIZE:
                    total += product(tile.to(DTYPE), inputs) * load_scales(scales, channels, group, OUTPUTS, SCALES)
                else:  # the weights are no more than the sums, and a second set of those would spill
                    tile *= load_scales(scales, channels, group, OUTPUTS, SCALES)
                    total = product(tile.to(DTYPE), inputs, total)
            else:
                scale, zero = load_scales_and_zeros(scales, channels, group, OUTPUTS, SCALES)
                low, high = centred(tile, zero, DTYPE, PTX)
                first = _load_inputs(rows, real, group * SIZE, SIZE // 2, INPUTS, EVEN)
                second = _load_inputs(rows, real, group * SIZE + SIZE // 2, SIZE // 2, INPUTS, EVEN)
                if DTYPE.is_fp8():
                    total += product(high, second, product(low, first)) * (scale.to(tl.float32) * FP8_CODE_UNIT)
                else:
                    total = product(high * scale, second, product(low * scale, first, total))
    if codes.dtype.element_ty != tl.uint8 and SCALES == 1:
        total *= load_scales(scales, channels, 0, OUTPUTS, SCALES)
    return total
