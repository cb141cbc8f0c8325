"""Attention over 4-bit tiles."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from disagg.kernels import kvarn
from disagg.kernels.gpu.attention import plan as planning
from disagg.kernels.gpu.attention import write
from disagg.kernels.gpu.attention.softmax import LEAST_MASS, LOG2_E, finish_segment, merge, read_segment, segment_rows
from disagg.kernels.gpu.hardware import launch_early
from disagg.kernels.gpu.kv_quant.kvarn4_keys import Steps, attend_keys
from disagg.kernels.gpu.kv_quant.kvarn4_rows import pack_finished, store_unfinished
from disagg.kernels.gpu.tiles import Tiling, launch_largest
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
    STEPS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    kv_head, lane = tl.program_id(0), tl.program_id(1)
    first_segment, end_segment = tl.load(lanes + lane), tl.load(lanes + lane + 1)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    for segment in range(first_segment, end_segment):
        token, request_index, first, end, partial = read_segment(segments, segment)
        heads, real_heads = segment_rows(run_lengths, token, kv_head, HEADS, GROUP, ROWS, QUERIES)
        least = tl.load(spans + 2 * request_index) + token - tl.load(spans + 2 * request_index + 1)
        if QUERIES == 1:
            own, most = least, least
        else:
            own, most = least + tl.arange(0, ROWS)[:, None] // GROUP, least + tl.load(run_lengths + token) - 1
        queries = q + (token * HEADS + heads[:, None]) * WIDTH + tl.arange(0, WIDTH)
        peak, mass, total = attend_keys(
            queries, real_heads[:, None], own, first, end, least, most, cache + kv_head * head_stride,
            tables + request_index * table_stride, fresh + kv_head * 2 * WIDTH, spans + 2 * request_index, scale,
            block_stride, HEADS // GROUP * 2 * WIDTH, WINDOW, STEPS,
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
    STEPS: tl.constexpr,
) -> None:
    kv_head, tile = tl.program_id(0), tiles + tl.program_id(1) * 4
    token, count, position, request_index = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    if count == 0:
        return
    rows = tl.arange(0, ROWS)[:, None]
    origin = (token.to(tl.int64) * HEADS + kv_head * GROUP) * WIDTH
    offsets, real = (rows // GROUP * HEADS + rows % GROUP) * WIDTH + tl.arange(0, WIDTH), rows // GROUP < count
    first = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0 * position
    _, mass, total = attend_keys(
        q + origin + offsets, real, position + rows // GROUP, first, position + count, position, position + count - 1,
        cache + kv_head * head_stride, tables + request_index * table_stride, fresh + kv_head * 2 * WIDTH,
        spans + 2 * request_index, scale, block_stride, HEADS // GROUP * 2 * WIDTH, WINDOW, STEPS,
    )  # fmt: skip
    tl.store(out + origin + offsets, total / mass[:, None], real)


def _steps(tiling: Tiling) -> Steps:
    return Steps(tiling.depth, tiling.stages, not triton.knobs.runtime.interpret)


def attend(q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0) -> Tensor:
    writes: kvarn.Plan = metadata.plan
    plan: planning.Plan = writes.attention
    (_, heads, width), kv_heads, tables, out = q.shape, cache.shape[1], metadata.block_tables, torch.empty_like(q)
    common = (
        q, out, cache, tables, writes.fresh, writes.spans, scale * LOG2_E, tables.stride(0), *cache.stride()[:2],
        heads, heads // kv_heads, width,
    )  # fmt: skip
    variant = q.device, metadata.layout, heads, window, plan.queries

    def prefill(tiling: Tiling) -> None:
        assert plan.tiles is not None
        _prefill[(kv_heads, len(plan.tiles))](*common, plan.tiles, tiling.rows, window, _steps(tiling), **tiling.launch)

    def decode(tiling: Tiling) -> None:
        work = plan.decodes[window]
        _decode[(kv_heads, len(work.lanes) - 1)](
            *common, work.lanes, work.segments, plan.partials, plan.partial_weights, plan.run_lengths, tiling.rows,
            plan.queries, window, _steps(tiling), **tiling.launch, **launch_early(q.device),
        )  # fmt: skip
        merge(work, plan, out)

    pack_finished(cache, tables, writes)
    if plan.tiles is not None:
        launch_largest(prefill, plan.prefill_tiling, variant, "depth")
    if plan.num_decodes:
        launch_largest(decode, plan.decode_tiling, variant, "depth")
    store_unfinished(cache, writes)
    return out @ kvarn.rotations(width, q.dtype, q.device)[1]
