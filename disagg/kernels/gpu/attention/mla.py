"""Paged attention for MLA. Decode absorbs the up-projections, and prefill expands the context piece by piece."""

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
    absorb,
    find_blocks,
    finish_segment,
    merge,
    product,
    read_segment,
)
from disagg.kernels.gpu.tiles import Tiling, launch_largest, padded
from disagg.kernels.interface import AttentionMetadata
from disagg.protocol.layout import KVLayout


@triton.jit
def _load_rows(rows: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + columns, real[:, None] & (columns < WIDTH), 0.0)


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
    latents = _load_rows(entries, keys < end, LATENT, PADDED_LATENT)
    return latents, _load_rows(entries + LATENT, keys < end, ROTARY, PADDED_ROTARY)


def _gather(cache: Tensor, blocks: Tensor, layout: KVLayout) -> Tensor:
    return cache.index_select(0, blocks)


@triton.jit
def _decode(
    q: tl.tensor,
    q_rotary: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    lanes: tl.tensor,
    segments: tl.tensor,
    partials: tl.tensor,
    partial_weights: tl.tensor,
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
) -> None:
    """Everything is transposed, heads last: Hopper's products want 64 rows, which keys and channels have to give."""
    heads, lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    real_heads = heads < HEADS
    for segment in range(tl.load(lanes + lane), tl.load(lanes + lane + 1)):
        token, request_index, first, end, partial = read_segment(segments, segment)
        table = tables + request_index * table_stride
        query = tl.trans(_load_rows(q + (token * HEADS + heads) * LATENT, real_heads, LATENT, PADDED_LATENT))
        turned = tl.trans(_load_rows(q_rotary + (token * HEADS + heads) * ROTARY, real_heads, ROTARY, PADDED_ROTARY))
        peak, mass = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([KEYS, ROWS], tl.float32)
        total = tl.zeros([PADDED_LATENT, ROWS], tl.float32)
        # Looked up a tile ahead, or Triton would spend pipeline stages on it for which there is no shared memory.
        blocks = find_blocks(table, first + tl.arange(0, KEYS), end, BLOCK_SIZE)
        for start in range(first, end, KEYS):
            keys = start + tl.arange(0, KEYS)
            rows = cache + blocks.to(tl.int64) * block_stride
            blocks = find_blocks(table, keys + KEYS, end, BLOCK_SIZE)
            latents, rotary = LOAD(
                rows, keys, end, LATENT, PADDED_LATENT, ROTARY, PADDED_ROTARY, BLOCK_SIZE, query.dtype
            )
            scores = product(latents, query.to(latents.dtype), product(rotary, turned.to(rotary.dtype)))
            scores = tl.where(keys[:, None] < end, scores * scale, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 0))
            weights, decay = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)[None, :]
            total = product(tl.trans(latents), weights.to(latents.dtype), total * decay)
            peak, mass = new_peak, mass * decay + weights
        denominator = tl.sum(mass, 0)
        finish_segment(
            tl.trans(total / denominator[None, :]), peak + tl.log2(denominator), out, partials, partial_weights,
            token, partial, heads, real_heads, HEADS, LATENT,
        )  # fmt: skip


def decode_latent(
    absorbed: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    load: object = _load_entries,
) -> Tensor:
    """For queries already in the latent's space, the weighted sum of latents."""
    plan: Plan = metadata.plan
    layout, tables, work = metadata.layout, metadata.block_tables, plan.decodes[0]
    _, heads, latent = absorbed.shape
    out = torch.empty_like(absorbed)
    grid = triton.cdiv(heads, plan.decode_tiling.rows), len(work.lanes) - 1
    common = (
        absorbed, q_rotary, out, cache, tables, work.lanes, work.segments, plan.partials, plan.partial_weights,
        scale * LOG2_E, tables.stride(0), cache.stride(0), heads,
    )  # fmt: skip

    def decode(tiling: Tiling) -> None:
        if tiling.specialised:
            from disagg.kernels.gpu.attention import mla_hopper

            mla_hopper.decode[grid](*common, layout.block_size)
        else:
            widths = latent, padded(latent), layout.rope_head_dim, padded(layout.rope_head_dim)
            _decode[grid](*common, *widths, layout.block_size, tiling.rows, tiling.columns, load, **tiling.launch)

    launch_largest(decode, plan.decode_tiling, (absorbed.device, layout, heads))
    merge(work, plan, out)
    return out


@triton.jit
def _prefill(
    q: tl.tensor,
    q_rotary: tl.tensor,
    expanded: tl.tensor,
    entries: tl.tensor,
    out: tl.tensor,
    log_mass: tl.tensor,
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
    real, tokens = rows < count, (token + rows).to(tl.int64)
    vectors = tokens * HEADS + head
    query = _load_rows(q + tokens * q_stride + head * head_stride, real, KEY, PADDED_KEY)
    turned = _load_rows(q_rotary + vectors * ROTARY, real, ROTARY, PADDED_ROTARY)

    # An earlier piece left its normalised result, which weighs as one key of score `log_mass`.
    resumed = rows < tl.where(first > 0, count, 0)
    peak, mass = tl.load(log_mass + vectors, resumed, LOWEST), resumed.to(tl.float32)
    total = _load_rows(out + vectors * VALUE, resumed, VALUE, PADDED_VALUE).to(tl.float32)
    for start in range(first, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        source = first_row - first + keys
        kv = expanded + (source * HEADS + head) * (KEY + VALUE)
        key_rotary = _load_rows(entries + source * (LATENT + ROTARY) + LATENT, keys < end, ROTARY, PADDED_ROTARY)
        scores = product(turned, tl.trans(key_rotary))
        scores = product(query, tl.trans(_load_rows(kv, keys < end, KEY, PADDED_KEY)), scores)
        scores = tl.where(keys[None, :] <= tl.minimum(position + rows, end - 1)[:, None], scores, -float("inf"))
        values = _load_rows(kv + KEY, keys < end, VALUE, PADDED_VALUE)
        peak, mass, total = absorb(scores, values, peak, mass, total, scale)
    tl.store(out + vectors[:, None] * VALUE + columns, total / mass[:, None], real[:, None] & (columns < VALUE))
    tl.store(log_mass + vectors, peak + tl.log2(mass), real)


def attend_latent(
    q: Tensor,
    q_rotary: Tensor,
    up: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    load: object = _load_entries,
    gather: Callable[[Tensor, Tensor, KVLayout], Tensor] = _gather,
) -> Tensor:
    """`load` reads a tile of entries in a kernel, and `gather` whole blocks. A packed format has its own."""
    plan: Plan = metadata.plan
    tokens, heads, key = q.shape
    latent, rotary, value = metadata.layout.latent_dim, metadata.layout.rope_head_dim, up.shape[1] - key
    out = q.new_empty(tokens, heads, value)
    if count := plan.num_decodes:
        absorbed = q.new_empty(count, heads, latent)
        torch.bmm(q[:count].transpose(0, 1), up[:, :key], out=absorbed.transpose(0, 1))
        latents = decode_latent(absorbed, q_rotary, cache, metadata, scale, load)
        torch.bmm(latents.transpose(0, 1), up[:, key:].mT, out=out[:count].transpose(0, 1))
    if plan.pieces:
        log_mass = q.new_empty(tokens, heads, dtype=torch.float32)

        def prefill(tiling: Tiling) -> None:
            for piece in plan.pieces:
                entries = gather(cache, piece.blocks, metadata.layout).view(-1, latent + rotary)
                _prefill[(heads, len(piece.tiles))](
                    q, q_rotary, F.linear(entries[:, :latent], up.flatten(0, 1)), entries, out, log_mass, piece.tiles,
                    scale * LOG2_E, q.stride(0), q.stride(1), heads, latent, key, padded(key), rotary, padded(rotary),
                    value, padded(value), tiling.rows, tiling.columns, **tiling.launch,
                )  # fmt: skip

        launch_largest(prefill, plan.prefill_tiling, (q.device, metadata.layout, up.shape, key))
    return out
