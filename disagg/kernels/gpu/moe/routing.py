"""Choosing each token's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import Routing


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    topk_ids: tl.tensor,
    scale: float,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    group, member = tl.arange(0, PADDED_GROUPS), tl.arange(0, PADDED_MEMBERS)[None, :]
    expert = group[:, None] * MEMBERS + member
    valid = (group[:, None] < GROUPS) & (member < MEMBERS)
    x = tl.load(logits + token * GROUPS * MEMBERS + expert, valid, 0.0)
    # A graph's padding rows hold anything, and must still pick distinct experts that exist.
    x = tl.where(valid, tl.where(tl.abs(x) < float("inf"), x, 0.0), -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    biased = scores if bias is None else scores + tl.load(bias + expert, valid, 0.0)
    biased = tl.where(valid, biased, -float("inf"))
    if TOP_GROUPS < GROUPS:
        group_score, best = tl.max(biased, 1, return_indices=True)
        if GROUP_BEST == 2:
            group_score += tl.max(tl.where(member == best[:, None], -float("inf"), biased), 1)
        is_open = group < 0
        for _ in tl.static_range(TOP_GROUPS):
            is_open |= group == tl.argmax(tl.where(is_open, -float("inf"), group_score), 0)
        biased = tl.where(is_open[:, None], biased, -float("inf"))

    ranks = tl.arange(0, PADDED_K)
    ids, id_scores = tl.zeros([PADDED_K], tl.int32), tl.zeros([PADDED_K], tl.float32)
    for rank in tl.static_range(TOP_K):
        winner = tl.min(tl.where(valid & (biased == tl.max(biased)), expert, GROUPS * MEMBERS - 1))
        won = valid & (expert == winner)
        ids = tl.where(ranks == rank, winner, ids)
        id_scores = tl.where(ranks == rank, tl.sum(tl.where(won, scores, 0.0)), id_scores)
        biased = tl.where(won, -float("inf"), biased)
    if NORMALIZE:
        id_scores /= tl.sum(id_scores) + 1e-20
    tl.store(topk_ids + token * TOP_K + ranks, ids, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, id_scores * scale, ranks < TOP_K)


def route(x: Tensor, gate: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    # Rounding the logits to 16 bits would change which experts win.
    needs_float32 = x.is_cuda and x.dtype != torch.float32
    logits = torch.mm(x, gate.T, out_dtype=torch.float32) if needs_float32 else torch.mm(x.float(), gate.float().T)
    weights = logits.new_empty(len(x), routing.top_k)
    topk_ids = torch.empty_like(weights, dtype=torch.int32)
    members, pad = len(gate) // routing.groups, triton.next_power_of_2
    _route[(len(x),)](
        logits, bias, weights, topk_ids, routing.scale, routing.groups, pad(routing.groups), members, pad(members),
        routing.top_k, pad(routing.top_k), routing.top_groups, routing.group_best, routing.sigmoid, routing.normalize,
        num_warps=1,
    )  # fmt: skip
    return weights, topk_ids
