"""Attention over each token's picks, for GQA and for MLA with its up-projections absorbed."""

from dataclasses import replace

import msgspec
import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.attention import mla
from disagg.kernels.gpu.attention.softmax import (
    LOG2_E,
    dot,
    finish_segment,
    init_softmax,
    merge_all,
    read_segment,
    update_softmax,
)
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.sparse.plan import SparsePlan
from disagg.kernels.gpu.tiles import Tiling, launch_largest, padded
from disagg.kernels.interface import AttentionMetadata


@triton.jit
def _load_keys_and_values(
    rows: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    dtype: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    own = rows + keys * DIM
    return mla.load_rows(own, keys < end, DIM, PADDED_DIM), mla.load_rows(
        own + BLOCK_SIZE * DIM, keys < end, DIM, PADDED_DIM
    )


@triton.jit
def _attend_picked(
    q: tl.tensor,
    q_rotary: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    picks: tl.tensor,
    partitions: tl.tensor,
    segments: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    scale: float,
    picks_stride: int,
    block_stride: tl.constexpr,
    head_stride: tl.constexpr,
    HEADS: tl.constexpr,
    GQA_RATIO: tl.constexpr,
    FIRST: tl.constexpr,
    PADDED_FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PADDED_SECOND: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LOAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`LOAD` gives the two halves of some entries: keys and values, or with `q_rotary`, latents and rotary keys."""
    PROGRAMS: tl.constexpr = (GQA_RATIO + ROWS - 1) // ROWS  # for each KV head
    kv_head, within = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS * ROWS + tl.arange(0, ROWS)
    heads, valid_heads, partition = kv_head * GQA_RATIO + within, within < GQA_RATIO, tl.program_id(1)
    wait_for_earlier_kernels(USE_PDL)
    for segment in range(tl.load(partitions + partition), tl.load(partitions + partition + 1)):
        token, _request, first, end, partial = read_segment(segments, segment)
        query = mla.load_rows(q + (token * HEADS + heads) * FIRST, valid_heads, FIRST, PADDED_FIRST)
        if q_rotary is not None:
            rope_query = mla.load_rows(q_rotary + (token * HEADS + heads) * SECOND, valid_heads, SECOND, PADDED_SECOND)
        row_max, row_sum, acc = init_softmax(ROWS, PADDED_FIRST)
        own = picks + token * picks_stride + tl.arange(0, KEYS)
        picked = tl.load(own + first, first + tl.arange(0, KEYS) < end, 0)  # one tile ahead, as in `mla`
        for start in range(first, end, KEYS):
            keys = start + tl.arange(0, KEYS)
            rows = cache + (picked // BLOCK_ROWS).to(tl.int64) * block_stride + kv_head * head_stride
            offsets = tl.where(keys < end, picked % BLOCK_ROWS, BLOCK_SIZE)
            picked = tl.load(own + start + KEYS, keys + KEYS < end, 0)
            first_half, second_half = LOAD(
                rows, offsets, BLOCK_SIZE, FIRST, PADDED_FIRST, SECOND, PADDED_SECOND, BLOCK_SIZE, query.dtype
            )
            scores = dot(query.to(first_half.dtype), tl.trans(first_half))
            if q_rotary is not None:
                scores = dot(rope_query.to(second_half.dtype), tl.trans(second_half), scores)
                values = first_half
            else:
                values = second_half
            scores = tl.where(keys[None, :] < end, scores, -float("inf"))
            row_max, row_sum, acc = update_softmax(scores, values, row_max, row_sum, acc, scale)
        finish_segment(
            acc / row_sum[:, None], row_max + tl.log2(row_sum), out, partials, partial_lse,
            token, partial, heads, valid_heads, HEADS, FIRST,
        )  # fmt: skip


def attend_picked(
    q: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    load: object = _load_keys_and_values,
    q_rotary: Tensor | None = None,
) -> Tensor:
    sparse: SparsePlan = metadata.plan
    plan, layout, out, heads, kv_heads = (
        sparse.attention,
        metadata.layout,
        torch.empty_like(q),
        q.shape[1],
        cache.shape[1],
    )
    schedule, widths = plan.decodes[0], [size for half in layout.halves for size in (half, padded(half))]

    def attend(tiling: Tiling) -> None:
        if tiling.specialized:
            from disagg.kernels.gpu.attention import mla_hopper

            assert q_rotary is not None
            by_pick = replace(metadata, block_tables=sparse.picks)
            mla_hopper.launch((q, q_rotary), out, cache, by_pick, plan, scale, sparse.block_rows)
        else:
            _attend_picked[(kv_heads * triton.cdiv(heads // kv_heads, tiling.rows), len(schedule.partitions) - 1)](
                q, q_rotary, out, cache, sparse.picks, schedule.partitions, schedule.segments, plan.partials,
                plan.partial_lse, scale * LOG2_E, sparse.picks.stride(0), *cache.stride()[:2], heads,
                heads // kv_heads, *widths, layout.block_size, sparse.block_rows, tiling.rows, tiling.columns, load,
                **tiling.launch, **pdl_arguments(q.device),
            )  # fmt: skip

    launch_largest(attend, plan.decode_tiling, (q.device, layout, heads))
    merge_all(plan, 0, out)
    return out


def attend_picked_latent(
    q: Tensor,
    q_rotary: Tensor,
    up: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    load: object = None,
) -> Tensor:
    def attend(absorbed: Tensor) -> Tensor:
        if load:
            return attend_picked(absorbed, cache, metadata, scale, load, q_rotary)
        # To the dense kernels, Hopper's among them, plain picks are the block table of blocks of one token.
        sparse: SparsePlan = metadata.plan
        layout = msgspec.structs.replace(metadata.layout, block_size=1)
        by_entry = replace(metadata, layout=layout, block_tables=sparse.picks, plan=sparse.attention)
        return mla.decode_latent(absorbed, q_rotary, cache[0, 0, 0], by_entry, scale)

    mla.attend_absorbed(q, up, out := q.new_empty(*q.shape[:2], up.shape[1] - q.shape[2]), attend)
    return out
