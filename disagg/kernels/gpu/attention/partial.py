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

_HEADS_PER_PROGRAM = tl.constexpr(8)  # with one each, starting the programs would take longer than their copies


@triton.jit
def _own_heads(HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    heads = tl.program_id(2) * _HEADS_PER_PROGRAM + tl.arange(0, _HEADS_PER_PROGRAM)[:, None]
    return heads, heads < HEADS


@triton.jit
def _copy_vectors(
    sources: tl.tensor, destinations: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    columns = tl.arange(0, PADDED)[None, :]
    in_bounds = valid & (columns < WIDTH)
    tl.store(destinations + columns, tl.load(sources + columns, in_bounds), in_bounds)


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
    token, rank = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head, valid = _own_heads(HEADS)
    source = q + (rank * rank_vectors + token * HEADS + head) * (LATENT + ROTARY)
    vector = (token * tl.num_programs(1) + rank) * HEADS + head
    wait_for_earlier_kernels(USE_PDL)
    _copy_vectors(source, absorbed + vector * LATENT, valid, LATENT, PADDED_LATENT)
    _copy_vectors(source + LATENT, q_rotary + vector * ROTARY, valid, ROTARY, PADDED_ROTARY)


def _latent_queries(q: Tensor, latent: int, rotary: int) -> tuple[Tensor, Tensor]:
    """The absorbed and the rotary queries as `[token, every rank's heads, width]`. Each rank's `q` is contiguous."""
    tokens, ranks, heads, width = q.shape
    absorbed, q_rotary = (q.new_empty(tokens, ranks * heads, each) for each in (latent, rotary))
    _split_queries[(tokens, ranks, triton.cdiv(heads, _HEADS_PER_PROGRAM.value))](
        q, absorbed, q_rotary, q.stride(1) // width, heads, latent, padded(latent), rotary, padded(rotary),
        **pdl_arguments(q.device),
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
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, rank = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head, valid = _own_heads(HEADS)
    source = (token * tl.num_programs(1) + rank) * HEADS + head
    row = (rank * tl.num_programs(0) + token) * HEADS + head
    wait_for_earlier_kernels(USE_PDL)
    own_lse = tl.load(lse + source, valid)
    _copy_vectors(partials + source * HEAD_DIM, grouped + row * STRIDE, valid, HEAD_DIM, PADDED_DIM)
    tl.store(grouped_lse + row * LSE_STRIDE, own_lse, valid)


def group_partials(partials: Tensor, lse: Tensor, grouped: Tensor, grouped_lse: Tensor) -> None:
    ranks, tokens, heads, head_dim = grouped.shape
    _group_by_rank[(tokens, ranks, triton.cdiv(heads, _HEADS_PER_PROGRAM.value))](
        partials, lse, grouped, grouped_lse, grouped.stride(2), grouped_lse.stride(2), heads, head_dim,
        padded(head_dim), **pdl_arguments(lse.device),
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
