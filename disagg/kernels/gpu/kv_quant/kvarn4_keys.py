"""One program's pass over `kvarn4`'s keys and values. Tiles are widened in registers as they are read."""

from typing import NamedTuple

import triton
import triton.language as tl

from disagg.kernels.gpu.attention.softmax import absorb, product, start_rows
from disagg.kernels.gpu.kv_quant.kvarn4_rows import PAGE, TILE, in_pages, tile_row

_HALF = tl.constexpr(TILE.value // 2)
_SHIFTS = "shl.b32 $0, $1, 4", "mov.b32 $0, $1", "shr.u32 $0, $1, 4", "shr.u32 $0, $1, 8"
_NIBBLES = tl.constexpr(tuple(f"{shift}; lop3.b32 $0, $0, 0x00F000F0, 0x54005400, 0xEA;" for shift in _SHIFTS))


class Steps(NamedTuple):
    keys: int
    stages: int
    ptx: bool  # which the interpreter cannot run


@triton.jit
def _code(words: tl.tensor, INDEX: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """In the middle bits of float16's 64 a code needs no conversion, and PTX moves two of them at once."""
    if PTX:
        bits = tl.inline_asm_elementwise(_NIBBLES[INDEX], "=r,r", [words], tl.uint16, True, 2)
    else:
        bits = ((words >> 4 * INDEX & 15) << 4 | 0x5400).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True) - 64


@triton.jit
def _number(numbers: tl.tensor, pairs: tl.tensor, odd: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """One of each pair. Nothing under four bytes is fetched ahead."""
    both = tl.load(numbers.to(tl.pointer_type(tl.uint32)) + pairs)
    return (both >> 16 * odd).to(tl.uint16).to(tl.float16, bitcast=True).to(dtype)


@triton.jit
def _scores(
    queries: tl.tuple, words: tl.tensor, numbers: tl.tuple, hidden: tl.tensor, LATE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """For the early or the late tokens, from `[channel pair, token]` words. `hidden` is 0 or minus infinity."""
    WIDTH: tl.constexpr = 2 * words.shape[0]
    dtype: tl.constexpr = queries[0].dtype
    by_channel, by_token, tokens = numbers
    pairs, sums = tl.arange(0, WIDTH // 2), hidden
    for odd in tl.static_range(2):
        step, offset = _number(by_channel, pairs, odd, dtype), _number(by_channel + WIDTH, pairs, odd, dtype)
        sums = product(queries[odd], _code(words, 2 * odd + LATE, PTX) * step[:, None] + offset[:, None], sums)
    return sums * _number(by_token + 2 * TILE + LATE * _HALF, tokens // 2, tokens % 2, tl.float32)[None, :]


@triton.jit
def _weigh(
    weights: tl.tuple, words: tl.tensor, numbers: tl.tuple, total: tl.tensor, ODD: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """For the even or the odd channels, from `[token, channel pair]` words."""
    WIDTH: tl.constexpr = 2 * words.shape[1]
    dtype: tl.constexpr = weights[0].dtype
    by_channel, by_token, tokens = numbers
    scale = _number(by_channel + 2 * WIDTH, tl.arange(0, WIDTH // 2), ODD, dtype)[None, :]
    for late in tl.static_range(2):
        step = _number(by_token + late * _HALF, tokens // 2, tokens % 2, dtype)[:, None]
        offset = _number(by_token + TILE + late * _HALF, tokens // 2, tokens % 2, dtype)[:, None]
        total = product(weights[late], (_code(words, 2 * ODD + late, PTX) * step + offset) * scale, total)
    return total


@triton.jit
def _attend_packed(
    query: tl.tensor,
    oldest: tl.tensor,
    edge: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    scale: float,
    block_stride: tl.constexpr,
    STEPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row sees the keys from its `oldest` to its `edge`, or with no `oldest` whole tiles.

    Codes are read as 16-bit words, which the hardware can lay out for a product. A word has an even and an odd channel
    of an early and a late token, so a step's keys, and its values, are four matrices.
    """
    ROWS: tl.constexpr = query.shape[0]
    WIDTH: tl.constexpr = query.shape[1]
    STEP: tl.constexpr = STEPS.keys // 2
    PTX: tl.constexpr = STEPS.ptx
    queries, zeros = query.reshape(ROWS, WIDTH // 2, 2).split(), tl.zeros([ROWS, STEP], tl.float32)
    peak, mass, even = start_rows(ROWS, WIDTH // 2)
    odd = even
    for step in tl.range(first_tile * (_HALF // STEP), end_tile * (_HALF // STEP), num_stages=STEPS.stages):
        tile = step // (_HALF // STEP)
        row, by_channel, by_token = tile_row(cache, table, tile, block_stride, WIDTH)
        tokens = step * STEP - tile * _HALF + tl.arange(0, STEP)
        words = row.to(tl.pointer_type(tl.uint16)) + tokens[:, None] * (WIDTH // 2) + tl.arange(0, WIDTH // 2)
        k, v, numbers = tl.trans(tl.load(words)), tl.load(words + _HALF * WIDTH // 2), (by_channel, by_token, tokens)
        if oldest is None:
            seen = tile * TILE < edge, tile * TILE < edge
        else:
            keys = (tile * TILE + tokens)[None, :]
            seen = (keys >= oldest) & (keys < edge), (keys + _HALF >= oldest) & (keys + _HALF < edge)
        early = _scores(queries, k, numbers, tl.where(seen[0], zeros, -float("inf")), 0, PTX)
        late = _scores(queries, k, numbers, tl.where(seen[1], zeros, -float("inf")), 1, PTX)
        new_peak = tl.maximum(peak, tl.max(tl.maximum(early, late), 1) * scale)
        early, late = tl.exp2(early * scale - new_peak[:, None]), tl.exp2(late * scale - new_peak[:, None])
        decay, weights = tl.exp2(peak - new_peak), (early.to(query.dtype), late.to(query.dtype))
        peak, mass = new_peak, mass * decay + tl.sum(early + late, 1)
        even = _weigh(weights, v, numbers, even * decay[:, None], 0, PTX)
        odd = _weigh(weights, v, numbers, odd * decay[:, None], 1, PTX)
    return peak, mass, tl.join(even, odd).reshape(query.shape)


@triton.jit
def attend_keys(
    queries: tl.tensor,
    real: tl.tensor,
    positions: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    fresh: tl.tensor,
    span: tl.tensor,
    scale: float,
    block_stride: tl.constexpr,
    fresh_stride: tl.constexpr,
    WINDOW: tl.constexpr,
    STEPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Over the keys from `first` to `end`, for queries whose `positions` are from `least` to `most`."""
    WIDTH: tl.constexpr = queries.shape[1]
    dtype: tl.constexpr = tl.float32 if queries.dtype.element_ty == tl.float32 else tl.float16
    oldest = tl.maximum(first, positions - WINDOW + 1) if WINDOW else first
    edge, start, first_token = positions // TILE * TILE, tl.load(span), tl.load(span + 1)
    peak, mass, total = _attend_packed(
        tl.load(queries, real, 0.0).to(dtype), oldest if WINDOW else None, tl.minimum(edge, end),
        tl.maximum(first // TILE, 1), tl.minimum(tl.cdiv(end, TILE), most // TILE), cache, table, scale,
        block_stride, STEPS,
    )  # fmt: skip

    # The sequence's first tile and the queries' own, laid end to end: from pages, and then from this step.
    # The queries are read again, so that they take no registers meanwhile.
    query, own = tl.load(queries, real, 0.0, volatile=True).to(dtype), tl.maximum(least // TILE, 1) * TILE
    for is_fresh in tl.static_range(2):
        low, high = (tl.maximum(first, start), end) if is_fresh else (first, tl.minimum(end, start))
        low, high = tl.minimum(low, TILE) + tl.maximum(low - own, 0), tl.minimum(high, TILE) + tl.maximum(high - own, 0)
        for place in tl.range(low, high, 16, num_stages=STEPS.stages):
            places = place + tl.arange(0, 16)
            at, exists = tl.where(places < TILE, places, places - TILE + own), (places < high)[:, None]
            if is_fresh:
                keys, to_values = fresh + (first_token + at - start).to(tl.int64) * fresh_stride, WIDTH
            else:
                keys, to_values = in_pages(cache, table, at, block_stride, WIDTH), PAGE * WIDTH
            keys = keys[:, None] + tl.arange(0, WIDTH)
            k, v = tl.load(keys, exists, 0.0).to(tl.float16), tl.load(keys + to_values, exists, 0.0).to(tl.float16)
            at = tl.where(places < high, at, -1)[None, :]
            seen = (at >= oldest) & (at <= positions) & ((at < TILE) | (at >= edge))
            scores = tl.where(seen, product(query, tl.trans(k.to(dtype))), -float("inf"))
            peak, mass, total = absorb(scores, v.to(dtype), peak, mass, total, scale)
    return peak, mass, total
