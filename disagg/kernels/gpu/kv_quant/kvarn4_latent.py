"""MLA over `kvarn4`'s 4-bit latents. A prefill dequantises them before it expands them, and a decode reads their codes.

A decode's matmuls are batched over the groups of channels, so each warp has one group and keeps its sums in registers.
The warps meet only to add up the scores.
"""

from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels import kvarn
from disagg.kernels.gpu.attention import mla
from disagg.kernels.gpu.attention.plan import Plan
from disagg.kernels.gpu.attention.softmax import LOG2_E, LOWEST, dot, finish_segment, merge_all, read_segment
from disagg.kernels.gpu.kv_quant import kvarn4_latent_rows as rows
from disagg.kernels.gpu.kv_quant.kvarn4_mainloop import EARLY_UNIT, LATE_UNIT, extract_codes, load_factor, loop_options
from disagg.kernels.gpu.kv_quant.kvarn4_write import TILE, tile_block
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.tiles import Tiling, launch_largest
from disagg.kernels.interface import AttentionMetadata

_UNQUANTIZED_KEYS = tl.constexpr(16)  # at a time


@triton.jit
def _scores(
    queries: tl.tuple, words: tl.tensor, factors: tl.tuple, scales: tl.tuple, PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each group's terms of the early and the late tokens' scores, from `[group, channel pair, token]` words."""
    dtype: tl.constexpr = queries[0].dtype
    steps, offsets, pairs = factors
    base = tl.zeros([words.shape[0], queries[0].shape[1], words.shape[2]], tl.float32)
    for odd in tl.static_range(2):
        offset = load_factor(offsets, tl.permute(pairs, (0, 2, 1)), odd, dtype)
        base = dot(queries[odd], offset.broadcast_to(words.shape), base)
    early, late = base * EARLY_UNIT, base * LATE_UNIT
    for odd in tl.static_range(2):
        scaled = queries[odd] * load_factor(steps, pairs, odd, dtype)
        early = dot(scaled, extract_codes(words, odd, 0, dtype, PTX), early)
        late = dot(scaled, extract_codes(words, odd, 1, dtype, PTX), late)
    return early * (scales[0] / EARLY_UNIT), late * (scales[1] / LATE_UNIT)


@triton.jit
def _attend_quantized(
    queries: tl.tuple,
    sequence: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    scale: float,
    block_stride: tl.constexpr,
    SIZES: tl.constexpr,
    LOOP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Attend over the tiles from `low` to `high`. As in `kvarn4_mainloop`, codes are multiplied as they lie."""
    query, rope_query, rope_channels = queries
    GROUPS: tl.constexpr = query.shape[0]
    ROWS: tl.constexpr = query.shape[1]
    WIDTH: tl.constexpr = query.shape[2]
    STEP: tl.constexpr = LOOP.keys // 2
    PTX: tl.constexpr = LOOP.ptx
    dtype: tl.constexpr = query.dtype
    group, pairs = tl.arange(0, GROUPS)[:, None, None], tl.arange(0, WIDTH // 2)[None, None, :]
    halves = query.reshape(GROUPS, ROWS, WIDTH // 2, 2).split()
    row_max, row_sum = tl.full([1, ROWS, 1], LOWEST, tl.float32), tl.zeros([1, ROWS, 1], tl.float32)
    accs = tl.zeros([GROUPS, ROWS, WIDTH // 2], tl.float32), tl.zeros([GROUPS, ROWS, WIDTH // 2], tl.float32)
    block = tile_block(sequence[1], tl.minimum(low, high - 1))  # looked up one step ahead, as in `mla`
    for done in tl.range(0, (high - low) * TILE // 2, STEP, num_stages=LOOP.stages):
        row, tokens = sequence[0] + block.to(tl.int64) * block_stride, (done + tl.arange(0, STEP)) % (TILE // 2)
        block = tile_block(sequence[1], tl.minimum((low * TILE + 2 * (done + STEP)) // TILE, high - 1))
        keys, by_channel, by_token = rows.row_parts(row, SIZES)
        first_words = (group * (TILE // 2) + tokens[None, :, None]) * (WIDTH // 2)
        words = tl.load(row.to(tl.pointer_type(tl.uint16)) + first_words + pairs)
        factors, own = (by_channel, by_channel + WIDTH, group * WIDTH + pairs), tokens[None, None, :]
        scales = (
            load_factor(by_token, (group * TILE + own) // 2, own % 2, tl.float32),
            load_factor(by_token + TILE // 2, (group * TILE + own) // 2, own % 2, tl.float32),
        )
        terms = _scores(halves, tl.permute(words, (0, 2, 1)), factors, scales, PTX)
        scores: tl.tuple = ()
        for late in tl.static_range(2):
            entries = keys + (tokens[None, :, None] + late * (TILE // 2)) * SIZES[2] + rope_channels
            rotary = tl.permute(tl.load(entries, rope_channels < SIZES[2], 0.0), (0, 2, 1)).to(dtype)
            scores += (tl.sum(dot(rope_query, rotary, terms[late]), 0, keep_dims=True) * scale,)
        new_max = tl.maximum(row_max, tl.max(tl.maximum(scores[0], scores[1]), 2, keep_dims=True))
        weights, decay = (tl.exp2(scores[0] - new_max), tl.exp2(scores[1] - new_max)), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights[0] + weights[1], 2, keep_dims=True)
        first, second = weights[0] * scales[0], weights[1] * scales[1]
        total = tl.sum(first + second, 2, keep_dims=True)
        updated: tl.tuple = ()
        for odd in tl.static_range(2):
            part = dot((first * (LATE_UNIT / EARLY_UNIT)).to(dtype), extract_codes(words, odd, 0, dtype, PTX))
            part = dot(second.to(dtype), extract_codes(words, odd, 1, dtype, PTX), part)
            part *= load_factor(factors[0], factors[2], odd, tl.float32) / LATE_UNIT
            updated += (accs[odd] * decay + part + total * load_factor(factors[1], factors[2], odd, tl.float32),)
        accs = updated
    return row_max, row_sum, tl.join(accs[0], accs[1]).reshape(query.shape)


@triton.jit
def _decode_latents(
    q: tl.tensor,
    q_rotary: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    step_kv: tl.tensor,
    spans: tl.tensor,
    partitions: tl.tensor,
    segments: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    out_lse: tl.tensor,
    positions: tl.tensor,
    scale: float,
    table_stride: int,
    block_stride: tl.constexpr,
    HEADS: tl.constexpr,
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
    LOOP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    dtype: tl.constexpr = tl.float32 if q.dtype.element_ty == tl.float32 else tl.float16
    LATENT: tl.constexpr = SIZES[0]
    GROUPS: tl.constexpr = SIZES[0] // SIZES[1]
    SHARE: tl.constexpr = max(SIZES[3] // GROUPS, 16)  # of the rotary key, that goes with each group
    heads, partition = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    group, valid_heads = tl.arange(0, GROUPS)[:, None, None], (heads < HEADS)[None, :, None]
    channels = group * SIZES[1] + tl.arange(0, SIZES[1])[None, None, :]
    rope_channels = group * SHARE + tl.arange(0, SHARE)[None, None, :]
    wait_for_earlier_kernels(USE_PDL)
    for segment in range(tl.load(partitions + partition), tl.load(partitions + partition + 1)):
        token, request_index, first, end, partial = read_segment(segments, segment)
        span, vectors = spans + 2 * request_index, token * HEADS + heads[None, :, None]
        sequence = cache, tables + request_index * table_stride, step_kv, span
        query = tl.load(q + vectors * LATENT + channels, valid_heads, 0.0).to(dtype)
        is_rotary = valid_heads & (rope_channels < SIZES[2])
        rope_query = tl.load(q_rotary + vectors * SIZES[2] + rope_channels, is_rotary, 0.0).to(dtype)
        # The tiles from `low` to `high` are quantised. The sink may lie before them, and the query's own after them.
        low, in_sink = tl.maximum(first // TILE, 1), tl.maximum(tl.minimum(end, TILE) - first, 0)
        high = tl.maximum(tl.minimum(tl.load(positions + token) // TILE, end // TILE), low)
        row_max, row_sum, acc = _attend_quantized(
            (query, rope_query, rope_channels), sequence, low, high, scale, block_stride, SIZES, LOOP
        )
        for done in tl.range(0, in_sink + tl.maximum(end - high * TILE, 0), _UNQUANTIZED_KEYS, num_stages=1):
            keys = tl.where(done < in_sink, done, high * TILE + done - in_sink) + tl.arange(0, _UNQUANTIZED_KEYS)
            latents = rows.load_unquantized(sequence, keys[None, :, None], end, channels, block_stride, SIZES).to(dtype)
            rotary = rows.load_unquantized(
                sequence, keys[None, :, None], end, LATENT + rope_channels, block_stride, SIZES
            )
            terms = dot(query, tl.permute(latents, (0, 2, 1)), dot(rope_query, tl.permute(rotary.to(dtype), (0, 2, 1))))
            scores = tl.where(keys[None, None, :] < end, tl.sum(terms, 0, keep_dims=True) * scale, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 2, keep_dims=True))
            weights, decay = tl.exp2(scores - new_max), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 2, keep_dims=True)
            acc = dot(weights.to(dtype).broadcast_to(terms.shape), latents, acc * decay)
        finish_segment(
            tl.permute(acc / row_sum, (1, 0, 2)).reshape(ROWS, LATENT), (row_max + tl.log2(row_sum)).reshape(ROWS),
            out, partials, partial_lse, token, partial, heads, heads < HEADS, HEADS, LATENT, None, out_lse,
        )  # fmt: skip


def decode_latent(
    writes: kvarn.Plan, absorbed: Tensor, q_rotary: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
) -> Tensor:
    plan: Plan = writes.attention
    tables, schedule, heads, out = metadata.block_tables, plan.decodes[0], absorbed.shape[1], torch.empty_like(absorbed)

    def decode(tiling: Tiling) -> None:
        if tiling.specialized:
            from disagg.kernels.gpu.attention import mla_hopper

            extra = writes.step_kv.half(), writes.spans, metadata.positions
            mla_hopper.launch((absorbed, q_rotary), out, cache, metadata, plan, scale, extra=extra)
        else:
            _decode_latents[(triton.cdiv(heads, tiling.rows), len(schedule.partitions) - 1)](
                absorbed, q_rotary, out, cache, tables, writes.step_kv, writes.spans, schedule.partitions,
                schedule.segments, plan.partials, plan.partial_lse, plan.lse, metadata.positions, scale * LOG2_E,
                tables.stride(0), cache.stride(0), heads, rows.sizes_of(metadata.layout), tiling.rows,
                loop_options(tiling), **tiling.launch, **pdl_arguments(out.device),
            )  # fmt: skip

    launch_largest(decode, plan.decode_tiling, (out.device, metadata.layout, heads), "depth")
    merge_all(plan, 0, out)
    return out


def decode_and_write(
    absorbed: Tensor, q_rotary: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
) -> Tensor:
    """As `attend_latent`, for a step whose queries are all absorbed."""
    rows.quantize_finished(cache, metadata.block_tables, metadata.plan, metadata.layout)
    out = decode_latent(metadata.plan, absorbed, q_rotary, cache, metadata, scale)
    rows.store_unfinished(cache, metadata.plan)
    return out


def attend_latent(
    q: Tensor, q_rotary: Tensor, up: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
) -> Tensor:
    writes: kvarn.Plan = metadata.plan
    rows.quantize_finished(cache, metadata.block_tables, writes, metadata.layout)
    readers = partial(decode_latent, writes), partial(rows.gather, metadata.block_tables, writes)
    out = mla.attend_latent(q, q_rotary, up, cache, replace(metadata, plan=writes.attention), scale, *readers)
    rows.store_unfinished(cache, writes)
    return out
