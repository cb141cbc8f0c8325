"""Attention over one rank's own blocks, and the merge of several ranks' results."""

from collections.abc import Callable
from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.attention import gqa, mla
from disagg.kernels.gpu.attention.plan import Plan
from disagg.kernels.gpu.attention.softmax import LOWEST
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.tiles import padded
from disagg.kernels.interface import AttentionMetadata


@triton.jit
def _copy_vector(source: tl.tensor, destination: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> None:
    columns = tl.arange(0, PADDED)
    tl.store(destination + columns, tl.load(source + columns, columns < WIDTH), columns < WIDTH)


@triton.jit(do_not_specialize=["rank_vectors"])
def _split_queries(
    q: tl.tensor,
    absorbed: tl.tensor,
    q_rotary: tl.tensor,
    rank_vectors: int,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, rank, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    source = q + (rank * rank_vectors + token * HEADS + head) * (LATENT + ROTARY)
    vector = (token * tl.num_programs(1) + rank) * HEADS + head
    wait_for_earlier_kernels(USE_PDL)
    _copy_vector(source, absorbed + vector * LATENT, LATENT, PADDED_LATENT)
    _copy_vector(source + LATENT, q_rotary + vector * ROTARY, ROTARY, PADDED_ROTARY)


def _latent_queries(q: Tensor, latent: int, rotary: int) -> tuple[Tensor, Tensor]:
    """The absorbed and the rotary queries as `[token, every rank's heads, width]`. Each rank's `q` is contiguous."""
    tokens, ranks, heads, width = q.shape
    absorbed, q_rotary = (q.new_empty(tokens, ranks * heads, each) for each in (latent, rotary))
    _split_queries[(tokens, ranks, heads)](
        q, absorbed, q_rotary, q.stride(1) // width, heads, latent, padded(latent), rotary, padded(rotary),
        num_warps=1, **pdl_arguments(q.device),
    )  # fmt: skip
    return absorbed, q_rotary


def attend_partial(
    q: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    plan: Plan | None = None,
    attend: Callable[..., Tensor] = gqa.attend,
    decode_latent: Callable[..., Tensor] = mla.decode_latent,
) -> tuple[Tensor, Tensor]:
    """A quantised format has its own `attend` and `decode_latent`. If its plan wraps attention's, it gives that too."""
    plan = plan or metadata.plan
    assert plan.lse is not None and plan.own_positions is not None
    layout, own = metadata.layout, replace(metadata, positions=plan.own_positions)
    if layout.kind == "mla":
        out = decode_latent(*_latent_queries(q, *layout.halves), cache, own, scale)
    else:
        out = attend(q.contiguous().flatten(1, 2), cache, own, scale)
    return out, plan.lse


@triton.jit
def _group_by_rank(
    partials: tl.tensor,
    lse: tl.tensor,
    grouped: tl.tensor,
    grouped_lse: tl.tensor,
    STRIDE: tl.constexpr,
    LSE_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, rank, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    source = (token * tl.num_programs(1) + rank) * tl.num_programs(2) + head
    row = (rank * tl.num_programs(0) + token) * tl.num_programs(2) + head
    wait_for_earlier_kernels(USE_PDL)
    _copy_vector(partials + source * HEAD_DIM, grouped + row * STRIDE, HEAD_DIM, PADDED_DIM)
    tl.store(grouped_lse + row * LSE_STRIDE, tl.load(lse + source))


def group_partials(partials: Tensor, lse: Tensor, grouped: Tensor, grouped_lse: Tensor) -> None:
    ranks, tokens, heads, head_dim = grouped.shape
    _group_by_rank[(tokens, ranks, heads)](
        partials, lse, grouped, grouped_lse, grouped.stride(2), grouped_lse.stride(2), head_dim, padded(head_dim),
        num_warps=1, **pdl_arguments(lse.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _merge_ranks(
    partials: tl.tensor,
    lse: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    LSE_STRIDE: tl.constexpr,
    RANKS: tl.constexpr,
    PADDED_RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ranks, columns = tl.arange(0, PADDED_RANKS), tl.arange(0, PADDED_DIM)
    has_keys = (ranks < RANKS) & (ranks * BLOCK_SIZE <= tl.load(positions + token))
    rows = (ranks * tokens + token) * HEADS + head
    wait_for_earlier_kernels(USE_PDL)
    scores = tl.load(lse + rows * LSE_STRIDE, has_keys, LOWEST)
    values = tl.load(partials + rows[:, None] * STRIDE + columns, has_keys[:, None] & (columns < HEAD_DIM), 0.0)
    weights = tl.exp2(scores - tl.max(scores))
    merged = tl.sum(values.to(tl.float32) * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (token * HEADS + head) * HEAD_DIM + columns, merged, columns < HEAD_DIM)


def merge_partials(partials: Tensor, lse: Tensor, metadata: AttentionMetadata) -> Tensor:
    ranks, tokens, heads, head_dim = partials.shape
    out = partials.new_empty(tokens, heads, head_dim)
    _merge_ranks[(tokens, heads)](
        partials, lse, metadata.positions, out, tokens, partials.stride(2), lse.stride(2), ranks,
        triton.next_power_of_2(ranks), heads, head_dim, padded(head_dim), metadata.layout.block_size, num_warps=2,
        **pdl_arguments(out.device),
    )  # fmt: skip
    return out
