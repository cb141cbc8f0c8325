"""Attention over `kvarn4`'s 4-bit tiles."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from disagg.kernels import kvarn
from disagg.kernels.gpu.attention import plan as planning
from disagg.kernels.gpu.attention import write
from disagg.kernels.gpu.attention.softmax import LOG2_E, MIN_ROW_SUM, finish_segment, merge, read_segment, segment_rows
from disagg.kernels.gpu.hardware import pdl_arguments
from disagg.kernels.gpu.kv_quant.kvarn4_mainloop import LoopOptions, attend_keys
from disagg.kernels.gpu.kv_quant.kvarn4_write import quantize_finished, store_unfinished
from disagg.kernels.gpu.tiles import Tiling, launch_largest
from disagg.kernels.interface import AttentionMetadata, AttentionShape, Spans

write_kv = partial(kvarn.write_rotated, write.write_kv)


class planner:
    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None:
        self._attention = planning.Planner(shape, max_seqs, max_tokens, device)
        self._writes = kvarn.WritePlanner(shape, max_seqs, max_tokens, device)
        self.graph_tokens = self._attention.graph_tokens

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
    query_lens: tl.tensor,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    WINDOW: tl.constexpr,
    LOOP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    kv_head, partition = tl.program_id(0), tl.program_id(1)
    first_segment, end_segment = tl.load(partitions + partition), tl.load(partitions + partition + 1)
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
    for segment in range(first_segment, end_segment):
        token, request_index, first, end, partial = read_segment(segments, segment)
        heads, valid_heads = segment_rows(query_lens, token, kv_head, HEADS, GQA_RATIO, ROWS, QUERIES)
        min_position = tl.load(spans + 2 * request_index) + token - tl.load(spans + 2 * request_index + 1)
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
            token, partial, heads, valid_heads, HEADS, HEAD_DIM,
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
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    kv_head, tile = tl.program_id(0), tiles + tl.program_id(1) * 4
    token, count, position, request_index = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if count == 0:
        return
    rows = tl.arange(0, ROWS)[:, None]
    origin = (token.to(tl.int64) * HEADS + kv_head * GQA_RATIO) * HEAD_DIM
    offsets = (rows // GQA_RATIO * HEADS + rows % GQA_RATIO) * HEAD_DIM + tl.arange(0, HEAD_DIM)
    valid = rows // GQA_RATIO < count
    first = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0 * position
    _, row_sum, acc = attend_keys(
        q + origin + offsets, valid, position + rows // GQA_RATIO, first, position + count, position,
        position + count - 1, cache + kv_head * head_stride, tables + request_index * table_stride,
        step_kv + kv_head * 2 * HEAD_DIM, spans + 2 * request_index, scale, block_stride,
        HEADS // GQA_RATIO * 2 * HEAD_DIM, WINDOW, LOOP,
    )  # fmt: skip
    tl.store(out + origin + offsets, acc / row_sum[:, None], valid)


def _loop_options(tiling: Tiling) -> LoopOptions:
    return LoopOptions(tiling.depth, tiling.stages, not triton.knobs.runtime.interpret)


def attend(q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0) -> Tensor:
    writes: kvarn.Plan = metadata.plan
    plan: planning.Plan = writes.attention
    (_, heads, head_dim), kv_heads, tables, out = q.shape, cache.shape[1], metadata.block_tables, torch.empty_like(q)
    common = (
        q, out, cache, tables, writes.step_kv, writes.spans, scale * LOG2_E, tables.stride(0), *cache.stride()[:2],
        heads, heads // kv_heads, head_dim,
    )  # fmt: skip
    variant = q.device, metadata.layout, heads, window, plan.queries

    def prefill(tiling: Tiling) -> None:
        assert plan.tiles is not None
        _prefill[(kv_heads, len(plan.tiles))](
            *common, plan.tiles, tiling.rows, window, _loop_options(tiling), **tiling.launch
        )

    def decode(tiling: Tiling) -> None:
        schedule = plan.decodes[window]
        _decode[(kv_heads, len(schedule.partitions) - 1)](
            *common, schedule.partitions, schedule.segments, plan.partials, plan.partial_lse, plan.query_lens,
            tiling.rows, plan.queries, window, _loop_options(tiling), **tiling.launch, **pdl_arguments(q.device),
        )  # fmt: skip
        merge(schedule, plan, out)

    quantize_finished(cache, tables, writes)
    if plan.tiles is not None:
        launch_largest(prefill, plan.prefill_tiling, variant, "depth")
    if plan.num_decodes:
        launch_largest(decode, plan.decode_tiling, variant, "depth")
    store_unfinished(cache, writes)
    return out @ kvarn.rotations(head_dim, q.dtype, q.device)[1]
