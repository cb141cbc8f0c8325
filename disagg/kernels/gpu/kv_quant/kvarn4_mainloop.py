"""One program's pass over `kvarn4`'s keys and values. Tiles are dequantised in registers as they are read."""

from typing import NamedTuple

import triton
import triton.language as tl

from disagg.kernels.gpu.attention.softmax import dot, init_softmax, update_softmax
from disagg.kernels.gpu.kv_quant.kvarn4_write import RESIDUAL_TOKENS, TILE, in_residual, tile_row

_HALF = tl.constexpr(TILE.value // 2)
_SHIFTS = "shl.b32 $0, $1, 4", "mov.b32 $0, $1", "shr.u32 $0, $1, 4", "shr.u32 $0, $1, 8"
_NIBBLES = tl.constexpr(tuple(f"{shift}; lop3.b32 $0, $0, 0x00F000F0, 0x54005400, 0xEA;" for shift in _SHIFTS))


class LoopOptions(NamedTuple):
    keys: int
    stages: int
    ptx: bool  # whether to use inline PTX, which Triton's interpreter cannot run


@triton.jit
def _code(words: tl.tensor, INDEX: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Extract one code from each word, as a float16.

    Placed in the middle bits of float16's 64, a code needs no conversion, and PTX moves two of them at once.
    """
    if PTX:
        bits = tl.inline_asm_elementwise(_NIBBLES[INDEX], "=r,r", [words], tl.uint16, True, 2)
    else:
        bits = ((words >> 4 * INDEX & 15) << 4 | 0x5400).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True) - 64


@triton.jit
def _load_factor(factors: tl.tensor, pairs: tl.tensor, odd: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Load one float16 of each pair, by loading the pair, since Triton prefetches nothing under four bytes."""
    both = tl.load(factors.to(tl.pointer_type(tl.uint32)) + pairs)
    return (both >> 16 * odd).to(tl.uint16).to(tl.float16, bitcast=True).to(dtype)


@triton.jit
def _scores(
    queries: tl.tuple, words: tl.tensor, factors: tl.tuple, mask: tl.tensor, LATE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """The scores of a tile's early or late tokens, from `[channel pair, token]` words. `mask` is 0 or -infinity."""
    HEAD_DIM: tl.constexpr = 2 * words.shape[0]
    dtype: tl.constexpr = queries[0].dtype
    by_channel, by_token, tokens = factors
    pairs, sums = tl.arange(0, HEAD_DIM // 2), mask
    for odd in tl.static_range(2):
        step = _load_factor(by_channel, pairs, odd, dtype)
        offset = _load_factor(by_channel + HEAD_DIM, pairs, odd, dtype)
        sums = dot(queries[odd], _code(words, 2 * odd + LATE, PTX) * step[:, None] + offset[:, None], sums)
    return sums * _load_factor(by_token + 2 * TILE + LATE * _HALF, tokens // 2, tokens % 2, tl.float32)[None, :]


@triton.jit
def _weigh_values(
    weights: tl.tuple, words: tl.tensor, factors: tl.tuple, acc: tl.tensor, ODD: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Add the weighted values' even or odd channels to `acc`, from `[token, channel pair]` words."""
    HEAD_DIM: tl.constexpr = 2 * words.shape[1]
    dtype: tl.constexpr = weights[0].dtype
    by_channel, by_token, tokens = factors
    scale = _load_factor(by_channel + 2 * HEAD_DIM, tl.arange(0, HEAD_DIM // 2), ODD, dtype)[None, :]
    for late in tl.static_range(2):
        step = _load_factor(by_token + late * _HALF, tokens // 2, tokens % 2, dtype)[:, None]
        offset = _load_factor(by_token + TILE + late * _HALF, tokens // 2, tokens % 2, dtype)[:, None]
        acc = dot(weights[late], (_code(words, 2 * ODD + late, PTX) * step + offset) * scale, acc)
    return acc


@triton.jit
def _attend_quantized(
    query: tl.tensor,
    oldest: tl.tensor,
    edge: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    scale: float,
    block_stride: tl.constexpr,
    LOOP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Attend over quantised tiles. Each row sees the keys from its `oldest` to its `edge`, or if None whole tiles.

    Codes are read as 16-bit words, which the hardware can lay out for a matmul. A word has an even and an odd channel
    of an early and a late token, so each step's keys are four matrices, and so are its values.
    """
    ROWS: tl.constexpr = query.shape[0]
    HEAD_DIM: tl.constexpr = query.shape[1]
    STEP: tl.constexpr = LOOP.keys // 2
    PTX: tl.constexpr = LOOP.ptx
    queries, zeros = query.reshape(ROWS, HEAD_DIM // 2, 2).split(), tl.zeros([ROWS, STEP], tl.float32)
    row_max, row_sum, even = init_softmax(ROWS, HEAD_DIM // 2)
    odd = even
    for step in tl.range(first_tile * (_HALF // STEP), end_tile * (_HALF // STEP), num_stages=LOOP.stages):
        tile = step // (_HALF // STEP)
        row, by_channel, by_token = tile_row(cache, table, tile, block_stride, HEAD_DIM)
        tokens = step * STEP - tile * _HALF + tl.arange(0, STEP)
        words = row.to(tl.pointer_type(tl.uint16)) + tokens[:, None] * (HEAD_DIM // 2) + tl.arange(0, HEAD_DIM // 2)
        k, v, factors = tl.trans(tl.load(words)), tl.load(words + _HALF * HEAD_DIM // 2), (by_channel, by_token, tokens)
        if oldest is None:
            visible = tile * TILE < edge, tile * TILE < edge
        else:
            keys = (tile * TILE + tokens)[None, :]
            visible = (keys >= oldest) & (keys < edge), (keys + _HALF >= oldest) & (keys + _HALF < edge)
        early = _scores(queries, k, factors, tl.where(visible[0], zeros, -float("inf")), 0, PTX)
        late = _scores(queries, k, factors, tl.where(visible[1], zeros, -float("inf")), 1, PTX)
        new_max = tl.maximum(row_max, tl.max(tl.maximum(early, late), 1) * scale)
        early, late = tl.exp2(early * scale - new_max[:, None]), tl.exp2(late * scale - new_max[:, None])
        decay, weights = tl.exp2(row_max - new_max), (early.to(query.dtype), late.to(query.dtype))
        row_max, row_sum = new_max, row_sum * decay + tl.sum(early + late, 1)
        even = _weigh_values(weights, v, factors, even * decay[:, None], 0, PTX)
        odd = _weigh_values(weights, v, factors, odd * decay[:, None], 1, PTX)
    return row_max, row_sum, tl.join(even, odd).reshape(query.shape)


@triton.jit
def attend_keys(
    queries: tl.tensor,
    valid: tl.tensor,
    positions: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    min_position: tl.tensor,
    max_position: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    step_kv: tl.tensor,
    span: tl.tensor,
    scale: float,
    block_stride: tl.constexpr,
    step_stride: tl.constexpr,
    WINDOW: tl.constexpr,
    LOOP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Attend over the keys from `first` to `end`, for queries between `min_position` and `max_position`."""
    HEAD_DIM: tl.constexpr = queries.shape[1]
    dtype: tl.constexpr = tl.float32 if queries.dtype.element_ty == tl.float32 else tl.float16
    oldest = tl.maximum(first, positions - WINDOW + 1) if WINDOW else first
    edge, start, first_token = positions // TILE * TILE, tl.load(span), tl.load(span + 1)
    row_max, row_sum, acc = _attend_quantized(
        tl.load(queries, valid, 0.0).to(dtype), oldest if WINDOW else None, tl.minimum(edge, end),
        tl.maximum(first // TILE, 1), tl.minimum(tl.cdiv(end, TILE), max_position // TILE), cache, table, scale,
        block_stride, LOOP,
    )  # fmt: skip

    # Now the unquantised keys: the sink and the queries' own tiles, laid end to end. They come first from residual
    # blocks, and then from this step. The queries are loaded again, so that they hold no registers in the loop above.
    query = tl.load(queries, valid, 0.0, volatile=True).to(dtype)
    own_tile_start = tl.maximum(min_position // TILE, 1) * TILE
    for from_step in tl.static_range(2):
        low, high = (tl.maximum(first, start), end) if from_step else (first, tl.minimum(end, start))
        low = tl.minimum(low, TILE) + tl.maximum(low - own_tile_start, 0)
        high = tl.minimum(high, TILE) + tl.maximum(high - own_tile_start, 0)
        for offset in tl.range(low, high, 16, num_stages=LOOP.stages):
            offsets = offset + tl.arange(0, 16)
            at, in_range = tl.where(offsets < TILE, offsets, offsets - TILE + own_tile_start), (offsets < high)[:, None]
            if from_step:
                keys, to_values = step_kv + (first_token + at - start).to(tl.int64) * step_stride, HEAD_DIM
            else:
                keys, to_values = in_residual(cache, table, at, block_stride, HEAD_DIM), RESIDUAL_TOKENS * HEAD_DIM
            keys = keys[:, None] + tl.arange(0, HEAD_DIM)
            k, v = tl.load(keys, in_range, 0.0).to(tl.float16), tl.load(keys + to_values, in_range, 0.0).to(tl.float16)
            at = tl.where(offsets < high, at, -1)[None, :]
            visible = (at >= oldest) & (at <= positions) & ((at < TILE) | (at >= edge))
            scores = tl.where(visible, dot(query, tl.trans(k.to(dtype))), -float("inf"))
            row_max, row_sum, acc = update_softmax(scores, v.to(dtype), row_max, row_sum, acc, scale)
    return row_max, row_sum, acc
