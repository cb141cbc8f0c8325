"""One step of a GEMV: loading a tile of weights, and multiplying each lane's vector by its inputs.

Converting each quantised weight to float32 would take longer than reading it. So a vector's few products are added up
in float16, two at a time, and only their sum is converted.
"""

import triton
import triton.language as tl

from disagg.kernels.gpu.gemm.fp4 import CODE_UNIT, unpack_codes, unpack_scale
from disagg.kernels.gpu.gemm.gemv_inputs import ELEMENTS, read_inputs
from disagg.kernels.gpu.gemm.mainloop import scale_and_zero, upcast_fp8


def _products(pairs: list[tuple[str, str, int, int]], finish: str) -> str:
    """PTX for the dot product of the weights in `$1` with the inputs from `$2` on.

    Each of `pairs` has the code that puts two weights in `w`, the register that sums them, and their two inputs.
    """
    lines = ["{", ".reg .b32 w, x, a, b, word0, word1, odd; .reg .b16 h0, h1, h2, h3;", "mov.b64 {word0, word1}, $1;"]
    started = set()
    for unpack, total, first, second in pairs:
        product = f"fma.rn.f16x2 {total}, w, x, {total};" if total in started else f"mul.rn.f16x2 {total}, w, x;"
        lines.append(f"{unpack} mov.b32 x, {{${2 + first}, ${2 + second}}}; {product}")
        started.add(total)
    return "\n".join([*lines, finish, "mov.b32 {h0, h1}, a; add.rn.f16 h0, h0, h1; cvt.f32.f16 $0, h0;", "}"])


_FP8 = tl.constexpr(
    _products(
        [
            (f"mov.b32 {{h0, h1}}, word{i // 2}; cvt.rn.f16x2.e4m3x2 w, h{i % 2};", "a", 2 * i, 2 * i + 1)
            for i in range(4)
        ],
        "",
    )
)
# Left where they lie in a float16, 4-bit codes need no conversion. They are subnormal numbers: a low nibble counts
# units of 2**-24, and a high one units of 2**-20, so the high ones' sum is divided by 16.
_INT4 = tl.constexpr(
    _products(
        [
            (f"shr.u32 odd, word{i // 2}, {8 * (i % 2)}; and.b32 w, odd, {mask};", total, first, first + 2)
            for total, mask, high in (("a", "0x000F000F", 0), ("b", "0x00F000F0", 8))
            for i, first in enumerate((high, high + 1, high + 4, high + 5))
        ],
        "mov.b32 w, 0x2C002C00; fma.rn.f16x2 a, b, w, a;",
    )
)
# Each word's second codes are first moved to where its first ones lie. 0xE4 takes `a` where `c` is set, and else `b`.
_FP4_SECOND = "shl.b32 w, WORD, 7; shr.u32 odd, WORD, 3; lop3.b32 WORD, w, odd, 0x80808080, 0xE4;"
_FP4 = tl.constexpr(
    _products(
        [
            (
                f"{_FP4_SECOND if second and i % 2 == 0 else ''} shl.b32 odd, WORD, {8 - 8 * (i % 2)}; "
                "and.b32 w, odd, 0x8E008E00;".replace("WORD", f"word{i // 2}"),
                total,
                second + first,
                second + first + 2,
            )
            for total, second in (("a", 0), ("b", 8))
            for i, first in enumerate((0, 1, 4, 5))
        ],
        # $18 has the two sums' scales.
        "prmt.b32 w, $18, 0, 0x4140; shl.b32 w, w, 7; mov.b32 {h2, h3}, w;"
        "mov.b32 w, {h2, h2}; mul.rn.f16x2 a, a, w; mov.b32 w, {h3, h3}; fma.rn.f16x2 a, b, w, a;",
    )
)
_INT4_UNIT = tl.constexpr(2.0**-24)
# A lane's inputs are scaled to under twice these, which is as large as they can be without a sum overflowing.
_FP8_RANGE, _INT4_RANGE, _FP4_RANGE = tl.constexpr(8.0), tl.constexpr(2.0**14), tl.constexpr(64.0)


@triton.jit
def locate_vectors(matrix: tl.tuple, experts: tl.tensor, vectors: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Where the first channel of a quantised matrix has these vectors' codes, and their scales."""
    codes, scales = matrix[0], matrix[1]
    if S.fp4_blocks:  # the scales of a vector's two halves are read together
        scales = scales.to(tl.pointer_type(tl.uint16))
    elif S.is_4_bit:  # a scale and its zero point are read as one word
        scales = scales.to(tl.pointer_type(tl.uint64 if scales.dtype.element_ty == tl.float32 else tl.uint32))
    groups = vectors // S.group_vectors
    within = groups * (S.outputs * S.group_vectors) + vectors % S.group_vectors
    words = codes.to(tl.pointer_type(tl.uint64)) + experts * (S.outputs * S.vectors) + within
    if S.fp4_blocks:
        blocks = vectors % S.group_vectors // (S.group_vectors // S.fp4_blocks)
        scales += (experts * S.scales + groups) * (S.outputs * S.fp4_blocks) + blocks
    else:
        scales += (experts * S.scales + (groups if S.scales > 1 else 0 * groups)) * S.outputs
    return words, scales


@triton.jit
def _of_part(
    first: tl.tensor, channels: tl.tuple, PART: tl.constexpr, STRIDE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Move pointers from the first channel to this part's. A constant distance from part 0 costs no instruction."""
    if S.outputs % S.channels:
        pointers = first + channels[PART] * STRIDE
    else:
        DISTANCE: tl.constexpr = PART // 2 + PART % 2 * (S.outputs // 2) if S.gated else PART
        pointers = first + channels[0] * STRIDE + DISTANCE * STRIDE
    return pointers


@triton.jit
def load_tile(
    matrix: tl.tuple, channels: tl.tuple, experts: tl.tensor, vectors: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Load each part's weights, and if they are quantised their scales. Vectors past the end repeat the last."""
    if S.vectors % S.lanes:
        vectors = tl.minimum(vectors, S.vectors - 1)
    tile: tl.tuple = ()
    if S.group_vectors:
        words, scales = locate_vectors(matrix, experts, vectors, S)
        for part in tl.static_range(len(channels)):
            if S.fp4_blocks:
                scale = tl.load(_of_part(scales, channels, part, S.fp4_blocks, S)).to(tl.uint32)
            elif S.shared_rows == 1:
                scale = tl.load(_of_part(scales, channels, part, 1, S))
            elif part < (2 if S.gated else 1):
                scale = tl.load(scales + channels[part] // S.shared_rows * S.shared_rows)
            else:
                scale = tile[part % 2 if S.gated else 0][1]
            tile += (
                (tl.load(_of_part(words, channels, part, S.group_vectors, S), eviction_policy="evict_first"), scale),
            )
    else:
        columns = vectors * ELEMENTS + tl.arange(0, ELEMENTS)[None, None, :]
        for part in tl.static_range(len(channels)):
            pointers = matrix[0] + (experts * S.outputs + channels[part].to(tl.int64)) * S.inputs + columns
            if S.inputs % ELEMENTS.value:
                tile += ((tl.load(pointers, columns < S.inputs, 0.0),),)
            else:
                tile += ((tl.load(pointers, eviction_policy="evict_first"),),)
    return tile


@triton.jit
def _unstack(x: tl.tensor) -> tl.tuple:
    """Each element of `[1, lane, element]`, as `[1, lane, 1]`."""
    if x.shape[2] == 1:
        elements: tl.tuple = (x,)
    else:
        first, second = x.reshape(1, x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2).split()
        elements = _unstack(first) + _unstack(second)
    return elements


@triton.jit
def stack(parts: tl.tuple) -> tl.tensor:
    """Join tensors along new last axes, which flatten to their order."""
    if len(parts) == 1:
        stacked = parts[0]
    else:
        pairs: tl.tuple = ()
        for index in tl.static_range(len(parts) // 2):
            pairs += (tl.join(parts[index], parts[index + len(parts) // 2]),)
        stacked = stack(pairs)
    return stacked


@triton.jit
def _to_halves(inputs: tl.tensor, later: tl.tensor, RANGE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scale each lane's inputs by a power of two that suits float16. Also return the unit that they then count."""
    largest = tl.max(tl.maximum(tl.abs(inputs), tl.abs(later)), 2, keep_dims=True)
    power = (tl.maximum(largest, 2.0**-60).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return (inputs * (RANGE / power)).to(tl.float16), (later * (RANGE / power)).to(tl.float16), power * (1 / RANGE)


@triton.jit
def multiply(
    tile: tl.tuple, x: tl.tensor, norm: tl.tuple, row: tl.tensor, vectors: tl.tensor, factors: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """The product of each of a tile's vectors with its inputs, as `[channel, lane, part]`."""
    if S.is_4_bit:  # the high nibbles have the second half of a group
        vectors += vectors // S.group_vectors * S.group_vectors
    inputs = read_inputs(x, norm, row, vectors, factors, S)
    later = read_inputs(x, norm, row, vectors + S.group_vectors, factors, S) if S.is_4_bit else inputs
    unit = 1.0
    if S.in_halves:
        RANGE: tl.constexpr = _FP4_RANGE if S.fp4_blocks else _INT4_RANGE if S.is_4_bit else _FP8_RANGE
        inputs, later, unit = _to_halves(inputs, later, RANGE)
        halves = _unstack(inputs) + _unstack(later) if S.is_4_bit else _unstack(inputs)
    if S.is_4_bit and S.fp4_blocks == 0:
        total = tl.sum(inputs.to(tl.float32) + later.to(tl.float32), 2, keep_dims=True)
    products: tl.tuple = ()
    for part in tl.static_range(len(tile)):
        weights = tile[part][0]
        if not S.group_vectors:
            sums = tl.sum(weights.to(tl.float32) * inputs, 2, keep_dims=True)
        elif S.in_halves and S.fp4_blocks > 0:
            operands = (weights,) + halves + (tile[part][1],)  # noqa: RUF005
            sums = tl.inline_asm_elementwise(_FP4, "=f,l" + ",h" * 16 + ",r", operands, tl.float32, True, 1)
        elif S.in_halves and S.is_4_bit:
            sums = tl.inline_asm_elementwise(_INT4, "=f,l" + ",h" * 16, (weights,) + halves, tl.float32, True, 1)  # noqa: RUF005
            sums /= _INT4_UNIT
        elif S.in_halves:
            sums = tl.inline_asm_elementwise(_FP8, "=f,l" + ",h" * 8, (weights,) + halves, tl.float32, True, 1)  # noqa: RUF005
        else:
            codes = (weights >> (8 * tl.arange(0, ELEMENTS)[None, None, :]).to(tl.uint64)).to(tl.uint8)
            if S.fp4_blocks:
                first, second = unpack_codes(codes)
                first, second = first * unpack_scale(tile[part][1], 0), second * unpack_scale(tile[part][1], 1)
                sums = tl.sum(first.to(tl.float32) * inputs + second.to(tl.float32) * later, 2, keep_dims=True)
            elif S.is_4_bit:
                sums = tl.sum(
                    (codes & 15).to(tl.float32) * inputs + (codes >> 4).to(tl.float32) * later, 2, keep_dims=True
                )
            else:
                sums = tl.sum(upcast_fp8(codes.to(tl.int8, bitcast=True)) * inputs, 2, keep_dims=True)
        if S.fp4_blocks:
            sums *= unit / CODE_UNIT
        elif S.is_4_bit:
            scale, zero = scale_and_zero(tile[part][1], x.dtype.element_ty)
            sums = (sums - zero.to(tl.float32) * total) * (scale.to(tl.float32) * unit)
        elif S.group_vectors:
            sums *= tile[part][1] * unit
        products += (sums,)
    return stack(products).reshape(sums.shape[0], sums.shape[1], len(tile))
