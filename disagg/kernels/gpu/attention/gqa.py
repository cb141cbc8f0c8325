"""Paged attention for GQA. A tile's rows are query heads that share a KV head, so each key is read only once."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from disagg.kernels.gpu.attention.plan import Plan
from disagg.kernels.gpu.attention.softmax import (
    LOG2_E,
    MIN_ROW_SUM,
    dot,
    find_blocks,
    finish_segment,
    init_softmax,
    merge,
    read_segment,
    segment_rows,
    update_softmax,
)
from disagg.kernels.gpu.hardware import pdl_arguments
from disagg.kernels.gpu.tiles import Tiling, launch_largest, padded
from disagg.kernels.interface import AttentionMetadata


@triton.jit
def _load_keys(
    cache: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    block_stride: int,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    MASKED: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load the keys and values at these positions. Slots from `end` on may hold NaN, so they are read as 0."""
    columns = tl.arange(0, PADDED_DIM)[None, :]
    in_bounds = columns < HEAD_DIM
    if MASKED:
        in_bounds = in_bounds & (keys < end)[:, None]
        blocks = find_blocks(table, keys, end, BLOCK_SIZE)
    else:
        blocks = tl.load(table + keys // BLOCK_SIZE)
    entries = cache + (blocks.to(tl.int64) * block_stride + keys % BLOCK_SIZE * HEAD_DIM)[:, None] + columns
    if MASKED or HEAD_DIM != PADDED_DIM:
        k, v = tl.load(entries, in_bounds, 0.0), tl.load(entries + BLOCK_SIZE * HEAD_DIM, in_bounds, 0.0)
    else:
        k, v = tl.load(entries), tl.load(entries + BLOCK_SIZE * HEAD_DIM)
    return k, v


@triton.jit
def _decode(
    q: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    partitions: tl.tensor,
    segments: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    positions: tl.tensor,
    query_lens: tl.tensor,
    scale: float,
    table_stride: int,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    LOAD: tl.constexpr,
    HEADS: tl.constexpr,
    GQA_RATIO: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    kv_head, partition = tl.program_id(0), tl.program_id(1)
    cache += kv_head * head_stride
    columns = tl.arange(0, PADDED_DIM)[None, :]
    first_segment, end_segment = tl.load(partitions + partition), tl.load(partitions + partition + 1)
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    for segment in range(first_segment, end_segment):
        token, request_index, first, end, partial = read_segment(segments, segment)
        heads, valid_heads = segment_rows(query_lens, token, kv_head, HEADS, GQA_RATIO, ROWS, QUERIES)
        if QUERIES > 1:
            query_positions = (tl.load(positions + token) + tl.arange(0, ROWS) // GQA_RATIO)[:, None]
        table = tables + request_index * table_stride
        query = tl.load(
            q + (token * HEADS + heads[:, None]) * HEAD_DIM + columns, valid_heads[:, None] & (columns < HEAD_DIM), 0.0
        )
        row_max, row_sum, acc = init_softmax(ROWS, PADDED_DIM)
        for start in range(first, end, KEYS):
            keys = start + tl.arange(0, KEYS)
            k, v = LOAD(cache, table, keys, end, block_stride, HEAD_DIM, PADDED_DIM, BLOCK_SIZE, True, query.dtype)
            visible = keys[None, :] < end
            if QUERIES > 1 and CAUSAL:
                visible = visible & (keys[None, :] <= query_positions)
            if QUERIES > 1 and WINDOW > 0:
                visible = visible & (keys[None, :] > query_positions - WINDOW)
            scores = tl.where(visible, dot(query.to(k.dtype), tl.trans(k)), -float("inf"))
            row_max, row_sum, acc = update_softmax(scores, v, row_max, row_sum, acc, scale)
        if QUERIES > 1:
            row_sum = tl.maximum(row_sum, MIN_ROW_SUM)
        finish_segment(
            acc / row_sum[:, None], row_max + tl.log2(row_sum), out, partials, partial_lse,
            token, partial, heads, valid_heads, HEADS, HEAD_DIM,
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
    GQA_RATIO: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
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
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    origin = (token.to(tl.int64) * HEADS + kv_head * GQA_RATIO) * HEAD_DIM
    offsets = (rows // GQA_RATIO * HEADS + rows % GQA_RATIO) * HEAD_DIM + columns
    in_bounds = (rows // GQA_RATIO < count) & (columns < HEAD_DIM)
    query = tl.load(q + origin + offsets, in_bounds, 0.0)
    positions, end = position + rows // GQA_RATIO, position + count
    row_max, row_sum, acc = init_softmax(ROWS, PADDED_DIM)

    # Keys before the diagonal tiles are seen by every row, and need no mask unless there is a window.
    # A block before the window may have been freed and hold NaN, so the window's oldest key is read in its place.
    oldest = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    first = oldest // KEYS * KEYS if WINDOW else 0
    diagonal = (position + 1) // KEYS * KEYS
    for start in range(first, diagonal, KEYS):
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        read = tl.maximum(keys, oldest) if WINDOW else keys
        k, v = LOAD(cache, table, read, end, block_stride, HEAD_DIM, PADDED_DIM, BLOCK_SIZE, False, query.dtype)
        scores = dot(query.to(k.dtype), tl.trans(k))
        if WINDOW:
            scores = tl.where(keys[None, :] > positions - WINDOW, scores, -float("inf"))
        row_max, row_sum, acc = update_softmax(scores, v, row_max, row_sum, acc, scale)
    for start in tl.range(diagonal, end, KEYS, num_stages=1):
        keys = start + tl.arange(0, KEYS)
        read = tl.maximum(keys, oldest) if WINDOW else keys
        k, v = LOAD(cache, table, read, end, block_stride, HEAD_DIM, PADDED_DIM, BLOCK_SIZE, True, query.dtype)
        visible = keys[None, :] <= positions
        if WINDOW:
            visible = visible & (keys[None, :] > positions - WINDOW)
        scores = tl.where(visible, dot(query.to(k.dtype), tl.trans(k)), -float("inf"))
        row_max, row_sum, acc = update_softmax(scores, v, row_max, row_sum, acc, scale)
    tl.store(out + origin + offsets, acc / row_sum[:, None], in_bounds)


def attend(
    q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0, load: object = _load_keys
) -> Tensor:
    """Run a step's prefills and decodes. `load` reads a tile of keys and values, and a quantised format has its own."""
    plan: Plan = metadata.plan
    layout, tables = metadata.layout, metadata.block_tables
    _, heads, head_dim = q.shape
    out = torch.empty_like(q)
    strides, sizes = (tables.stride(0), cache.stride(0)), (heads, heads // cache.shape[1], head_dim)
    shape = *strides, cache.stride(1), load, *sizes, padded(head_dim), layout.block_size
    variant = q.device, layout, heads, window, plan.queries

    def prefill(tiling: Tiling) -> None:
        assert plan.tiles is not None
        grid, common = (cache.shape[1], len(plan.tiles)), (q, out, cache, tables, plan.tiles, scale * LOG2_E)
        if tiling.specialized:
            from disagg.kernels.gpu.attention import gqa_hopper

            gqa_hopper.prefill[grid](*common, *strides, *sizes, layout.block_size, tiling.columns, tiling.stages)
        else:
            _prefill[grid](*common, *shape, tiling.rows, tiling.columns, window, **tiling.launch)

    def decode(tiling: Tiling) -> None:
        schedule = plan.decodes[window]
        _decode[(cache.shape[1], len(schedule.partitions) - 1)](
            q, out, cache, tables, schedule.partitions, schedule.segments, plan.partials, plan.partial_lse,
            metadata.positions, plan.query_lens, scale * LOG2_E, *shape, tiling.rows, tiling.columns, plan.queries,
            window, plan.causal or window > 0, **tiling.launch, **pdl_arguments(q.device),
        )  # fmt: skip
        merge(schedule, plan, out)

    if plan.tiles is not None:
        launch_largest(prefill, plan.prefill_tiling, variant)
    if plan.num_decodes:
        launch_largest(decode, plan.decode_tiling, variant)
    return out
