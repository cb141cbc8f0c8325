"""Paged attention for MLA. Decodes and small steps absorb the up-projections, and prefills expand their contexts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.attention.plan import Plan
from disagg.kernels.gpu.attention.softmax import (
    LOG2_E,
    LOWEST,
    MIN_ROW_SUM,
    dot,
    find_blocks,
    finish_segment,
    merge_all,
    merge_splits,
    read_segment,
    update_softmax,
)
from disagg.kernels.gpu.gemm.by_head import project_heads
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.tiles import Tiling, launch_largest, padded
from disagg.kernels.interface import AttentionMetadata, Layer
from disagg.protocol.layout import KVLayout


@triton.jit
def load_rows(rows: tl.tensor, valid: tl.tensor, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, PADDED_DIM)[None, :]
    return tl.load(rows[:, None] + columns, valid[:, None] & (columns < HEAD_DIM), 0.0)


@triton.jit
def _load_entries(
    rows: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    LATENT: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    entries = rows + keys % BLOCK_SIZE * (LATENT + ROTARY)
    latents = load_rows(entries, keys < end, LATENT, PADDED_LATENT)
    return latents, load_rows(entries + LATENT, keys < end, ROTARY, PADDED_ROTARY)


def _gather(cache: Tensor, blocks: Tensor, layout: KVLayout) -> Tensor:
    return cache.index_select(0, blocks)


@triton.jit
def _decode(
    q: tl.tensor,
    q_rotary: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    partitions: tl.tensor,
    segments: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    out_lse: tl.tensor,
    scale: float,
    table_stride: int,
    block_stride: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LOAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Decode with everything transposed, so that heads are the columns.

    Hopper's matmuls need 64 rows, and there are that many keys and channels, but not always that many heads.
    """
    heads, partition = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    valid_heads = heads < HEADS
    wait_for_earlier_kernels(USE_PDL)
    for segment in range(tl.load(partitions + partition), tl.load(partitions + partition + 1)):
        token, request_index, first, end, partial = read_segment(segments, segment)
        table = tables + request_index * table_stride
        query = tl.trans(load_rows(q + (token * HEADS + heads) * LATENT, valid_heads, LATENT, PADDED_LATENT))
        rope_query = tl.trans(
            load_rows(q_rotary + (token * HEADS + heads) * ROTARY, valid_heads, ROTARY, PADDED_ROTARY)
        )
        row_max, row_sum = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([KEYS, ROWS], tl.float32)
        acc = tl.zeros([PADDED_LATENT, ROWS], tl.float32)
        # Blocks are looked up one tile ahead. Otherwise Triton would spend pipeline stages on the look-up, and there is
        # no shared memory for them.
        blocks = find_blocks(table, first + tl.arange(0, KEYS), end, BLOCK_SIZE)
        for start in range(first, end, KEYS):
            keys = start + tl.arange(0, KEYS)
            rows = cache + blocks.to(tl.int64) * block_stride
            blocks = find_blocks(table, keys + KEYS, end, BLOCK_SIZE)
            latents, rotary = LOAD(
                rows, keys, end, LATENT, PADDED_LATENT, ROTARY, PADDED_ROTARY, BLOCK_SIZE, query.dtype
            )
            scores = dot(latents, query.to(latents.dtype), dot(rotary, rope_query.to(rotary.dtype)))
            scores = tl.where(keys[:, None] < end, scores * scale, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 0))
            weights, decay = tl.exp2(scores - new_max[None, :]), tl.exp2(row_max - new_max)[None, :]
            acc = dot(tl.trans(latents), weights.to(latents.dtype), acc * decay)
            row_max, row_sum = new_max, row_sum * decay + weights
        denominator = tl.sum(row_sum, 0)
        finish_segment(
            tl.trans(acc / denominator[None, :]), row_max + tl.log2(denominator), out, partials, partial_lse,
            token, partial, heads, valid_heads, HEADS, LATENT, None, out_lse,
        )  # fmt: skip


def decode_latent(
    absorbed: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    load: object = _load_entries,
) -> Tensor:
    """Attend with queries that are already in the latent space, and return the weighted sum of the latents."""
    plan: Plan = metadata.plan
    layout, tables, schedule = metadata.layout, metadata.block_tables, plan.decodes[0]
    _, heads, latent = absorbed.shape
    out = torch.empty_like(absorbed)

    def decode(tiling: Tiling) -> None:
        if tiling.specialized:
            from disagg.kernels.gpu.attention import mla_hopper

            mla_hopper.launch((absorbed, q_rotary), out, cache, metadata, plan, scale)
        else:
            _decode[(triton.cdiv(heads, tiling.rows), len(schedule.partitions) - 1)](
                absorbed, q_rotary, out, cache, tables, schedule.partitions, schedule.segments, plan.partials,
                plan.partial_lse, plan.lse, scale * LOG2_E, tables.stride(0), cache.stride(0), heads, latent,
                padded(latent), layout.rope_head_dim, padded(layout.rope_head_dim), layout.block_size, tiling.rows,
                tiling.columns, load, **tiling.launch, **pdl_arguments(out.device),
            )  # fmt: skip

    launch_largest(decode, plan.decode_tiling, (absorbed.device, layout, heads))
    merge_all(plan, 0, out)
    return out


@triton.jit
def _prefill(
    q: tl.tensor,
    q_rotary: tl.tensor,
    expanded: tl.tensor,
    entries: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    tiles: tl.tensor,
    scale: float,
    q_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    KEY: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, tile = tl.program_id(0), tiles + tl.program_id(1) * 6
    token, count, position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    first_row, first, end = tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, PADDED_VALUE)[None, :]
    valid, tokens = rows < count, (token + rows).to(tl.int64)
    query = load_rows(q + tokens * q_stride + head * head_stride, valid, KEY, PADDED_KEY)
    rope_query = load_rows(q_rotary + (tokens * HEADS + head) * ROTARY, valid, ROTARY, PADDED_ROTARY)

    # Each split takes its share of every chunk's keys, and has a result of its own. The previous chunk left that
    # normalised in `out`, where it counts as a single key whose score is `lse`.
    split, splits, units = tl.program_id(2), tl.num_programs(2), tl.cdiv(end - first, KEYS)
    resumed, vectors = rows < tl.where(first > 0, count, 0), (tokens * splits + split) * HEADS + head
    row_max, row_sum = tl.load(lse + vectors, resumed, LOWEST), resumed.to(tl.float32)
    acc = load_rows(out + vectors * VALUE, resumed, VALUE, PADDED_VALUE).to(tl.float32)
    for unit in range(units * split // splits, units * (split + 1) // splits):
        keys = first + unit * KEYS + tl.arange(0, KEYS)
        source = first_row - first + keys
        kv = expanded + (source * HEADS + head) * (KEY + VALUE)
        key_rotary = load_rows(entries + source * (LATENT + ROTARY) + LATENT, keys < end, ROTARY, PADDED_ROTARY)
        scores = dot(rope_query, tl.trans(key_rotary))
        scores = dot(query, tl.trans(load_rows(kv, keys < end, KEY, PADDED_KEY)), scores)
        scores = tl.where(keys[None, :] <= tl.minimum(position + rows, end - 1)[:, None], scores, -float("inf"))
        values = load_rows(kv + KEY, keys < end, VALUE, PADDED_VALUE)
        row_max, row_sum, acc = update_softmax(scores, values, row_max, row_sum, acc, scale)
    row_sum = tl.maximum(row_sum, MIN_ROW_SUM)
    tl.store(out + vectors[:, None] * VALUE + columns, acc / row_sum[:, None], valid[:, None] & (columns < VALUE))
    tl.store(lse + vectors, row_max + tl.log2(row_sum), valid)


def attend_absorbed(q: Tensor, up: Tensor, out: Tensor, attend: Layer) -> None:
    """Take queries into the latent space, `attend` with them there, and expand the results into `out`."""
    (tokens, heads, key), latent = q.shape, up.shape[2]
    absorbed = project_heads(q, up[:, :key], q.new_empty(tokens, heads, latent))
    project_heads(attend(absorbed), up[:, key:].mT, out)


def attend_latent(
    q: Tensor,
    q_rotary: Tensor,
    up: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    decode: Callable[[Tensor, Tensor, Tensor, AttentionMetadata, float], Tensor] = decode_latent,
    gather: Callable[[Tensor, Tensor, KVLayout], Tensor] = _gather,
) -> Tensor:
    """Run a step's MLA decodes and prefills.

    `gather` reads the entries of whole blocks. A quantised format has its own, and its own `decode`.
    """
    plan: Plan = metadata.plan
    layout, (tokens, heads, key) = metadata.layout, q.shape
    latent, rotary, value = layout.latent_dim, layout.rope_head_dim, up.shape[1] - key
    out = q.new_empty(tokens, heads, value)
    if count := plan.num_decodes:
        attend_absorbed(q[:count], up, out[:count], lambda x: decode(x, q_rotary, cache, metadata, scale))

    def expand_and_attend(q: Tensor, q_rotary: Tensor, out: Tensor) -> None:
        splits, merges = plan.context_chunks[0].splits, plan.context_chunks[0].merges
        lse = q.new_empty(tokens * splits, heads, dtype=torch.float32)
        results = out if splits == 1 else q.new_empty(tokens * splits, heads, value)

        def prefill(tiling: Tiling) -> None:
            for chunk in plan.context_chunks:
                entries = gather(cache, chunk.blocks, layout).view(-1, latent + rotary)
                _prefill[(heads, len(chunk.tiles), splits)](
                    q, q_rotary, F.linear(entries[:, :latent], up.flatten(0, 1)), entries, results, lse, chunk.tiles,
                    scale * LOG2_E, q.stride(0), q.stride(1), heads, latent, key, padded(key), rotary, padded(rotary),
                    value, padded(value), tiling.rows, tiling.columns, **tiling.launch,
                )  # fmt: skip

        launch_largest(prefill, plan.prefill_tiling, (q.device, layout, up.shape, key))
        merge_splits(merges, results, lse, out)  # even with nothing to merge, so that the warm-up compiles it

    if plan.context_chunks:  # their number and sizes depend on the contexts
        metadata.outside_graph(expand_and_attend, q, q_rotary, out)
    return out
