"""Paged attention for GQA. A tile's rows are query heads that share a key head, so keys are read once for them all."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from disagg.kernels.gpu.attention.plan import Plan
from disagg.kernels.gpu.attention.softmax import (
    LEAST_MASS,
    LOG2_E,
    absorb,
    find_blocks,
    finish_segment,
    merge,
    product,
    read_segment,
    segment_rows,
    start_rows,
)
from disagg.kernels.gpu.hardware import launch_early
from disagg.kernels.gpu.tiles import Tiling, launch_largest, padded
from disagg.kernels.interface import AttentionMetadata


@triton.jit
def _load_keys(
    cache: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    block_stride: int,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    MASKED: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Keys and values at these positions. Slots from `end` on may hold NaN, so they read as 0."""
    columns = tl.arange(0, PADDED)[None, :]
    inside = columns < WIDTH
    if MASKED:
        inside = inside & (keys < end)[:, None]
        blocks = find_blocks(table, keys, end, BLOCK_SIZE)
    else:
        blocks = tl.load(table + keys // BLOCK_SIZE)
    entries = cache + (blocks.to(tl.int64) * block_stride + keys % BLOCK_SIZE * WIDTH)[:, None] + columns
    if MASKED or WIDTH != PADDED:
        k, v = tl.load(entries, inside, 0.0), tl.load(entries + BLOCK_SIZE * WIDTH, inside, 0.0)
    else:
        k, v = tl.load(entries), tl.load(entries + BLOCK_SIZE * WIDTH)
    return k, v


@triton.jit
def _decode(
    q: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    lanes: tl.tensor,
    segments: tl.tensor,
    partials: tl.tensor,
    partial_weights: tl.tensor,
    positions: tl.tensor,
    run_lengths: tl.tensor,
    scale: float,
    table_stride: int,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    LOAD: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    kv_head, lane = tl.program_id(0), tl.program_id(1)
    cache += kv_head * head_stride
    columns = tl.arange(0, PADDED)[None, :]
    first_segment, end_segment = tl.load(lanes + lane), tl.load(lanes + lane + 1)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    for segment in range(first_segment, end_segment):
        token, request_index, first, end, partial = read_segment(segments, segment)
        heads, real_heads = segment_rows(run_lengths, token, kv_head, HEADS, GROUP, ROWS, QUERIES)
        if QUERIES > 1:
            own = (tl.load(positions + token) + tl.arange(0, ROWS) // GROUP)[:, None]
        table = tables + request_index * table_stride
        query = tl.load(
            q + (token * HEADS + heads[:, None]) * WIDTH + columns, real_heads[:, None] & (columns < WIDTH), 0.0
        )
        peak, mass, total = start_rows(ROWS, PADDED)
        for start in range(first, end, KEYS):
            keys = start + tl.arange(0, KEYS)
            k, v = LOAD(cache, table, keys, end, block_stride, WIDTH, PADDED, BLOCK_SIZE, True, query.dtype)
            seen = keys[None, :] < end
            if QUERIES > 1 and CAUSAL:
                seen = seen & (keys[None, :] <= own)
            if QUERIES > 1 and WINDOW > 0:
                seen = seen & (keys[None, :] > own - WINDOW)
            scores = tl.where(seen, product(query.to(k.dtype), tl.trans(k)), -float("inf"))
            peak, mass, total = absorb(scores, v, peak, mass, total, scale)
        if QUERIES > 1:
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
    tiles: tl.tensor,
    scale: float,
    table_stride: int,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    LOAD: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    kv_head, tile = tl.program_id(0), tiles + tl.program_id(1) * 4
    token, count, position, request_index = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if count == 0:
        return
    cache += kv_head * head_stride
    table = tables + request_index * table_stride
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    origin = (token.to(tl.int64) * HEADS + kv_head * GROUP) * WIDTH
    offsets = (rows // GROUP * HEADS + rows % GROUP) * WIDTH + columns
    inside = (rows // GROUP < count) & (columns < WIDTH)
    query = tl.load(q + origin + offsets, inside, 0.0)
    positions, end = position + rows // GROUP, position + count
    peak, mass, total = start_rows(ROWS, PADDED)

    # Keys before the diagonal tiles are seen by every row, and need no mask unless there is a window.
    # A block before the window may have been freed and hold NaN, so the window's oldest key is read in its place.
    oldest = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    first = oldest // KEYS * KEYS if WINDOW else 0
    diagonal = (position + 1) // KEYS * KEYS
    for start in range(first, diagonal, KEYS):
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        read = tl.maximum(keys, oldest) if WINDOW else keys
        k, v = LOAD(cache, table, read, end, block_stride, WIDTH, PADDED, BLOCK_SIZE, False, query.dtype)
        scores = product(query.to(k.dtype), tl.trans(k))
        if WINDOW:
            scores = tl.where(keys[None, :] > positions - WINDOW, scores, -float("inf"))
        peak, mass, total = absorb(scores, v, peak, mass, total, scale)
    for start in tl.range(diagonal, end, KEYS, num_stages=1):
        keys = start + tl.arange(0, KEYS)
        read = tl.maximum(keys, oldest) if WINDOW else keys
        k, v = LOAD(cache, table, read, end, block_stride, WIDTH, PADDED, BLOCK_SIZE, True, query.dtype)
        seen = keys[None, :] <= positions
        if WINDOW:
            seen = seen & (keys[None, :] > positions - WINDOW)
        scores = tl.where(seen, product(query.to(k.dtype), tl.trans(k)), -float("inf"))
        peak, mass, total = absorb(scores, v, peak, mass, total, scale)
    tl.store(out + origin + offsets, total / mass[:, None], inside)


def attend(
    q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0, load: object = _load_keys
) -> Tensor:
    """`load` is how a tile of keys and values is read, which a packed format may do its own way."""
    plan: Plan = metadata.plan
    layout, tables = metadata.layout, metadata.block_tables
    _, heads, width = q.shape
    out = torch.empty_like(q)
    strides, sizes = (tables.stride(0), cache.stride(0)), (heads, heads // cache.shape[1], width)
    shape = *strides, cache.stride(1), load, *sizes, padded(width), layout.block_size
    variant = q.device, layout, heads, window, plan.queries

    def prefill(tiling: Tiling) -> None:
        assert plan.tiles is not None
        grid, common = (cache.shape[1], len(plan.tiles)), (q, out, cache, tables, plan.tiles, scale * LOG2_E)
        if tiling.specialised:
            from disagg.kernels.gpu.attention import gqa_hopper

            gqa_hopper.prefill[grid](*common, *strides, *sizes, layout.block_size, tiling.columns, tiling.stages)
        else:
            _prefill[grid](*common, *shape, tiling.rows, tiling.columns, window, **tiling.launch)

    def decode(tiling: Tiling) -> None:
        work = plan.decodes[window]
        _decode[(cache.shape[1], len(work.lanes) - 1)](
            q, out, cache, tables, work.lanes, work.segments, plan.partials, plan.partial_weights, metadata.positions,
            plan.run_lengths, scale * LOG2_E, *shape, tiling.rows, tiling.columns, plan.queries, window,
            plan.causal or window > 0, **tiling.launch, **launch_early(q.device),
        )  # fmt: skip
        merge(work, plan, out)

    if plan.tiles is not None:
        launch_largest(prefill, plan.prefill_tiling, variant)
    if plan.num_decodes:
        launch_largest(decode, plan.decode_tiling, variant)
    return out
