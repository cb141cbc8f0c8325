"""Attention over `kvarn4`'s 4-bit tiles."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import kvarn, kvarn_latent
from disagg.kernels.gpu.attention import plan as planning
from disagg.kernels.gpu.attention import write
from disagg.kernels.gpu.attention.partial import attend_partial as attend_own_blocks
from disagg.kernels.gpu.attention.partial_plan import PartialPlanner
from disagg.kernels.gpu.attention.prefill_work import find_vectors, own_waves, read_work, store_results
from disagg.kernels.gpu.attention.softmax import (
    LOG2_E,
    MIN_ROW_SUM,
    finish_segment,
    merge_all,
    read_segment,
    segment_rows,
)
from disagg.kernels.gpu.kv_quant import kvarn4_latent
from disagg.kernels.gpu.kv_quant.kvarn4_mainloop import attend_keys, loop_options
from disagg.kernels.gpu.kv_quant.kvarn4_write import quantize_finished, store_unfinished
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.tiles import Tiling, launch_largest
from disagg.kernels.interface import AttentionMetadata, AttentionShape, Spans

write_kv = partial(kvarn.write_rotated, write.write_kv)
write_latent, prepare_up = partial(kvarn_latent.write_rotated, write.write_latent), kvarn_latent.prepare_up
attend_latent = kvarn4_latent.attend_latent


class planner:
    reads_block_tables = True

    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None:
        kind = PartialPlanner if shape.layout.context_ranks > 1 else planning.Planner
        self._attention = kind(shape, max_seqs, max_tokens, device)
        self._writes = kvarn.WritePlanner(shape, max_seqs, max_tokens, device)
        self.find_shared_prefixes = self._attention.find_shared_prefixes

    def plan(self, spans: Spans, graph_tokens: int | None = None) -> kvarn.Plan:
        return self._writes.plan(spans, graph_tokens, self._attention.plan(spans, graph_tokens))


@triton.jit
def _decode(
    q: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    step_kv: tl.tensor,
    spans: tl.tensor,
    scale: float,
    table_stride: int,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    HEADS: tl.constexpr,
    GQA_RATIO: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    partitions: tl.tensor,
    segments: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    out_lse: tl.tensor,
    first_positions: tl.tensor,
    query_lens: tl.tensor,
    sinks: tl.tensor,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    WINDOW: tl.constexpr,
    LOOP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    kv_head, partition = tl.program_id(0), tl.program_id(1)
    first_segment, end_segment = tl.load(partitions + partition), tl.load(partitions + partition + 1)
    wait_for_earlier_kernels(USE_PDL)
    for segment in range(first_segment, end_segment):
        token, request_index, first, end, partial = read_segment(segments, segment)
        heads, valid_heads = segment_rows(query_lens, token, kv_head, HEADS, GQA_RATIO, ROWS, QUERIES)
        min_position = tl.load(first_positions + token)
        if QUERIES == 1:
            positions, max_position = min_position, min_position
        else:
            positions = min_position + tl.arange(0, ROWS)[:, None] // GQA_RATIO
            max_position = min_position + tl.load(query_lens + token) - 1
        queries = q + (token * HEADS + heads[:, None]) * HEAD_DIM + tl.arange(0, HEAD_DIM)
        row_max, row_sum, acc = attend_keys(
            queries, valid_heads[:, None], positions, first, end, min_position, max_position,
            cache + kv_head * head_stride, tables + request_index * table_stride, step_kv + kv_head * 2 * HEAD_DIM,
            spans + 2 * request_index, scale, block_stride, HEADS // GQA_RATIO * 2 * HEAD_DIM, WINDOW, LOOP,
        )  # fmt: skip
        row_sum = tl.maximum(row_sum, MIN_ROW_SUM)
        finish_segment(
            acc / row_sum[:, None], row_max + tl.log2(row_sum), out, partials, partial_lse,
            token, partial, heads, valid_heads, HEADS, HEAD_DIM, sinks, out_lse,
        )  # fmt: skip


@triton.jit
def _prefill(
    q: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    step_kv: tl.tensor,
    spans: tl.tensor,
    scale: float,
    table_stride: int,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    HEADS: tl.constexpr,
    GQA_RATIO: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    tiles: tl.tensor,
    queries: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    sinks: tl.tensor,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    rows = tl.arange(0, ROWS)[:, None]
    for wave in range(own_waves(tiles, HEADS // GQA_RATIO)):
        work = read_work(tiles, wave, HEADS // GQA_RATIO)
        vectors, valid = find_vectors(queries, work, rows, 0, HEADS, GQA_RATIO)
        first = tl.maximum(work.position - WINDOW + 1, 0) if WINDOW else work.first_key
        row_max, row_sum, acc = attend_keys(
            q + vectors.to(tl.int64) * HEAD_DIM + tl.arange(0, HEAD_DIM), valid, work.position + rows // GQA_RATIO,
            first, work.end_key, work.position, work.position + work.queries - 1, cache + work.kv_head * head_stride,
            tables + work.request_index * table_stride, step_kv + work.kv_head * 2 * HEAD_DIM,
            spans + 2 * work.request_index, scale, block_stride, HEADS // GQA_RATIO * 2 * HEAD_DIM, WINDOW, LOOP,
        )  # fmt: skip
        row_sum = tl.maximum(row_sum, MIN_ROW_SUM)
        results, lse = (out, partials, partial_lse, sinks), row_max + tl.log2(row_sum)
        store_results(acc / row_sum[:, None], lse, results, queries, work, HEADS, GQA_RATIO, HEAD_DIM)


def attend(
    q: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
    soft_cap: float = 0.0,
) -> Tensor:
    assert not soft_cap, "a model that caps its scores refuses this format when it is built"
    writes: kvarn.Plan = metadata.plan
    plan: planning.Plan = writes.attention
    (_, heads, head_dim), kv_heads, tables, out = q.shape, cache.shape[1], metadata.block_tables, torch.empty_like(q)
    common = (
        q, out, cache, tables, writes.step_kv, writes.spans, scale * LOG2_E, tables.stride(0), *cache.stride()[:2],
        heads, heads // kv_heads, head_dim,
    )  # fmt: skip
    variant = q.device, metadata.layout, heads, window, plan.queries

    def prefill(tiling: Tiling) -> None:
        assert plan.prefills is not None
        if tiling.specialized:
            from disagg.kernels.gpu.attention import gqa_hopper

            results, extra = (out, plan.partials, plan.partial_lse, sinks), (writes.step_kv.half(), writes.spans)
            gqa_hopper.prefill(q, results, cache, metadata, plan, scale, tiling, window, extra=extra)
        else:
            _prefill[(plan.prefills.programs,)](
                *common, plan.prefills.tiles, plan.prefills.queries, plan.partials, plan.partial_lse, sinks,
                tiling.rows, window, loop_options(tiling), **tiling.launch,
            )  # fmt: skip

    def decode(tiling: Tiling) -> None:
        schedule = plan.decodes[window]
        _decode[(kv_heads, len(schedule.partitions) - 1)](
            *common, schedule.partitions, schedule.segments, plan.partials, plan.partial_lse, plan.lse,
            metadata.positions, plan.query_lens, sinks, tiling.rows, plan.queries, window, loop_options(tiling),
            **tiling.launch, **pdl_arguments(q.device),
        )  # fmt: skip

    quantize_finished(cache, tables, writes)
    if plan.prefills:
        launch_largest(prefill, plan.prefill_tiling, variant, "depth")
    if plan.num_decodes:
        launch_largest(decode, plan.decode_tiling, variant, "depth")
    merge_all(plan, window, out, sinks)
    store_unfinished(cache, writes)
    return out @ kvarn.rotations(head_dim, q.dtype, q.device)[1]


def attend_partial(q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float) -> tuple[Tensor, Tensor]:
    return attend_own_blocks(q, cache, metadata, scale, metadata.plan.attention, attend, kvarn4_latent.decode_and_write)
