"""Attention over 4-bit tiles, which are widened in registers as they are read."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import kvarn
from disagg.kernels.gpu import plan as planning
from disagg.kernels.gpu import write
from disagg.kernels.gpu.kvarn4_rows import PAGE, TILE, load_unpacked, pack_finished, store_unfinished, tile_row
from disagg.kernels.gpu.softmax import (
    LEAST_MASS,
    LOG2_E,
    absorb,
    finish_segment,
    merge,
    product,
    read_segment,
    segment_rows,
    start_rows,
)
from disagg.kernels.interface import AttentionMetadata, AttentionShape, Spans

write_kv = partial(kvarn.write_rotated, write.write_kv)


class planner:
    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None:
        self._attention = planning.Planner(shape, max_seqs, max_tokens, device)
        self._writes = kvarn.Writes(shape, max_seqs, max_tokens, device)
        self.graph_tokens = self._attention.graph_tokens

    def plan(self, spans: Spans, graph_tokens: int | None = None) -> kvarn.Plan:
        return self._writes.plan(spans, graph_tokens, self._attention.plan(spans, graph_tokens))


@triton.jit
def _widen(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Less 8, to be near 0. In the last bits of float16's 1024, a code needs no conversion, which is slow."""
    return (((codes & 15).to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True) - 1032).to(dtype)


@triton.jit
def _attend(
    query: tl.tensor,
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
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Over the keys from `first` to `end`, for queries whose `positions` are from `least` to `most`."""
    WIDTH: tl.constexpr = query.shape[1]
    HALF: tl.constexpr = TILE // 2
    if query.dtype != tl.float32:
        query = query.to(tl.float16)
    dtype: tl.constexpr = query.dtype
    peak, mass, total = start_rows(query.shape[0], WIDTH)
    oldest, edge = tl.maximum(first, positions - WINDOW + 1 if WINDOW else 0 * positions), positions // TILE * TILE
    channels, tokens = tl.arange(0, WIDTH)[None, :], tl.arange(0, HALF)

    for tile in range(tl.maximum(first // TILE, 1), tl.minimum(tl.cdiv(end, TILE), most // TILE)):
        row, by_channel, by_token = tile_row(cache, table, tile, block_stride, WIDTH)
        codes = row + tokens[:, None] * WIDTH + channels
        k_codes, v_codes = tl.load(codes), tl.load(codes + HALF * WIDTH)
        # The numbers go onto the queries and the weights, so the codes reach the products with nothing done to them.
        k_step, k_offset = tl.load(by_channel + channels).to(tl.float32), tl.load(by_channel + WIDTH + channels)
        stepped, base = (query * k_step).to(dtype), tl.sum(query * (k_offset + 8 * k_step), 1, keep_dims=True)
        v_scale = tl.load(by_channel + 2 * WIDTH + channels).to(tl.float32)
        for half in tl.static_range(2):
            own, keys = by_token + half * HALF + tokens[None, :], (tokens + tile * TILE + half * HALF)[None, :]
            scores = product(stepped, _widen(tl.trans(k_codes) >> 4 * half, dtype)) + base
            scores *= tl.load(own + 2 * TILE).to(tl.float32) * scale
            scores = tl.where((keys >= oldest) & (keys < tl.minimum(edge, end)), scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            v_step = tl.load(own).to(tl.float32)
            values = product((weights * v_step).to(dtype), _widen(v_codes >> 4 * half, dtype))
            values += tl.sum(weights * (tl.load(own + TILE) + 8 * v_step), 1, keep_dims=True)
            peak, mass, total = new_peak, mass * decay + tl.sum(weights, 1), total * decay[:, None] + values * v_scale

    for stretch in tl.static_range(2):  # the sequence's first tile, and then the queries' own
        if stretch == 0:
            low, high, floor = first, tl.minimum(end, TILE), oldest
        else:
            low, high, floor = tl.maximum(first, tl.maximum(least // TILE, 1) * TILE), end, tl.maximum(oldest, edge)
        for start in tl.range(low, high, PAGE, num_stages=1):
            at = start + tl.arange(0, PAGE)
            plain_k = load_unpacked(cache, table, fresh, span, at, high, 0, block_stride, fresh_stride, WIDTH)
            plain_v = load_unpacked(cache, table, fresh, span, at, high, 1, block_stride, fresh_stride, WIDTH)
            seen = (at[None, :] >= floor) & (at[None, :] <= tl.minimum(positions, high - 1))
            plain_scores = tl.where(seen, product(query, tl.trans(plain_k.to(dtype))), -float("inf"))
            peak, mass, total = absorb(plain_scores, plain_v.to(dtype), peak, mass, total, scale)
    return peak, mass, total


@triton.jit
def _decode(
    q: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    fresh: tl.tensor,
    spans: tl.tensor,
    scale: float,
    table_stride: int,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    lanes: tl.tensor,
    segments: tl.tensor,
    partials: tl.tensor,
    partial_weights: tl.tensor,
    run_lengths: tl.tensor,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    kv_head, lane = tl.program_id(0), tl.program_id(1)
    for segment in range(tl.load(lanes + lane), tl.load(lanes + lane + 1)):
        token, seat, first, end, partial = read_segment(segments, segment)
        heads, real_heads = segment_rows(run_lengths, token, kv_head, HEADS, GROUP, ROWS, QUERIES)
        least = tl.load(spans + 2 * seat) + token - tl.load(spans + 2 * seat + 1)
        if QUERIES == 1:
            own, most = least, least
        else:
            own, most = least + tl.arange(0, ROWS)[:, None] // GROUP, least + tl.load(run_lengths + token) - 1
        query = tl.load(q + (token * HEADS + heads[:, None]) * WIDTH + tl.arange(0, WIDTH), real_heads[:, None], 0.0)
        peak, mass, total = _attend(
            query, own, first, end, least, most, cache + kv_head * head_stride,
            tables + seat * table_stride, fresh + kv_head * 2 * WIDTH, spans + 2 * seat, scale,
            block_stride, HEADS // GROUP * 2 * WIDTH, WINDOW,
        )  # fmt: skip
        mass = tl.maximum(mass, LEAST_MASS)
        finish_segment(
            total / mass[:, None], peak + tl.log2(mass), out, partials, partial_weights,
            token, partial, heads, real_heads, HEADS, WIDTH,
        )  # fmt: skip


@triton.jit
def _prefill(
    q: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    fresh: tl.tensor,
    spans: tl.tensor,
    scale: float,
    table_stride: int,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    kv_head, tile = tl.program_id(0), tiles + tl.program_id(1) * 4
    token, count, position, seat = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if count == 0:
        return
    rows = tl.arange(0, ROWS)[:, None]
    origin = (token.to(tl.int64) * HEADS + kv_head * GROUP) * WIDTH
    offsets, real = (rows // GROUP * HEADS + rows % GROUP) * WIDTH + tl.arange(0, WIDTH), rows // GROUP < count
    first = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0 * position
    _, mass, total = _attend(
        tl.load(q + origin + offsets, real, 0.0), position + rows // GROUP, first, position + count,
        position, position + count - 1, cache + kv_head * head_stride, tables + seat * table_stride,
        fresh + kv_head * 2 * WIDTH, spans + 2 * seat, scale, block_stride, HEADS // GROUP * 2 * WIDTH, WINDOW,
    )  # fmt: skip
    tl.store(out + origin + offsets, total / mass[:, None], real)


def attend(q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0) -> Tensor:
    writes: kvarn.Plan = metadata.plan
    plan: planning.Plan = writes.attention
    (_, heads, width), kv_heads, tables, out = q.shape, cache.shape[1], metadata.block_tables, torch.empty_like(q)
    common = (
        q, out, cache, tables, writes.fresh, writes.spans, scale * LOG2_E, tables.stride(0), *cache.stride()[:2],
        heads, heads // kv_heads, width,
    )  # fmt: skip
    pack_finished(cache, tables, writes)
    if plan.tiles is not None:
        tiling = plan.prefill_tiling
        _prefill[(kv_heads, len(plan.tiles))](*common, plan.tiles, tiling.rows, window, **tiling.launch)
    if plan.num_decodes:
        tiling, work = plan.decode_tiling, plan.decodes[window]
        _decode[(kv_heads, len(work.lanes) - 1)](
            *common, work.lanes, work.segments, plan.partials, plan.partial_weights, plan.run_lengths, tiling.rows,
            plan.queries, window, **tiling.launch,
        )  # fmt: skip
        merge(work, plan, out)
    store_unfinished(cache, writes)
    return out @ kvarn.rotations(width, q.dtype, q.device)[1]
