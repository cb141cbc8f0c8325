"""Choosing each token's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.gpu.attention.softmax import dot
from disagg.kernels.gpu.gemm.gemv import gemv
from disagg.kernels.gpu.gemm.linear import suits_gemv
from disagg.kernels.gpu.launching import pdl_arguments, wait_for_earlier_kernels
from disagg.kernels.gpu.tiles import padded
from disagg.kernels.interface import Routing, Rows, as_tensor
from disagg.kernels.stripes import PADDING

_PADDING = tl.constexpr(PADDING)
_TILE, _SPLIT_BYTES = 16, 1024
_MAX_SPLITS, _MAX_TOKENS, _MAX_PROGRAMS = 8, 64, 256  # for a larger product, cuBLAS is quicker


@triton.jit(do_not_specialize=["tokens"])
def _split_logits(
    x: tl.tensor,
    gate: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program has a few experts, a few tokens and one split of the inputs. It writes `[token, split, expert]`."""
    experts, split = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :], tl.program_id(1)
    rows, inputs = tl.program_id(2) * TILE + tl.arange(0, TILE)[:, None], split * DEPTH + tl.arange(0, DEPTH)
    weights = tl.load(gate + experts * INPUTS + inputs[:, None], (experts < EXPERTS) & (inputs < INPUTS)[:, None], 0.0)
    wait_for_earlier_kernels(USE_PDL)
    values = tl.load(x + rows * INPUTS + inputs[None, :], (rows < tokens) & (inputs < INPUTS)[None, :], 0.0)
    own = partials + (rows * tl.num_programs(1) + split) * EXPERTS + experts
    tl.store(own, dot(values, weights), (rows < tokens) & (experts < EXPERTS))


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    slot_mapping: tl.tensor,
    weights: tl.tensor,
    topk_ids: tl.tensor,
    scale: float,
    SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BIASES_LOGITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    group, member = tl.arange(0, PADDED_GROUPS), tl.arange(0, PADDED_MEMBERS)[None, :]
    expert = group[:, None] * MEMBERS + member
    valid = (group[:, None] < GROUPS) & (member < MEMBERS)
    is_padding = False if slot_mapping is None else tl.load(slot_mapping + token) == _PADDING
    wait_for_earlier_kernels(USE_PDL)
    x = tl.zeros(expert.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        x += tl.load(logits + (token * SPLITS + split) * GROUPS * MEMBERS + expert, valid, 0.0)
    if BIASES_LOGITS:
        x += tl.load(bias + expert, valid, 0.0)
    # A row that is not finite must still pick distinct experts that exist.
    x = tl.where(valid, tl.where(tl.abs(x) < float("inf"), x, 0.0), -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    biased = scores if bias is None or BIASES_LOGITS else scores + tl.load(bias + expert, valid, 0.0)
    biased = tl.where(valid, biased, -float("inf"))
    if TOP_GROUPS < GROUPS:
        group_score, best = tl.max(biased, 1, return_indices=True)
        if GROUP_BEST == 2:
            group_score += tl.max(tl.where(member == best[:, None], -float("inf"), biased), 1)
        is_open = group < 0
        for _ in tl.static_range(TOP_GROUPS):
            is_open |= group == tl.argmax(tl.where(is_open, -float("inf"), group_score), 0)
        biased = tl.where(is_open[:, None], biased, -float("inf"))

    # As integers the scores keep their order, and a warp finds their maximum with one instruction.
    bits = biased.to(tl.int32, bitcast=True)
    keys, ranks = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), tl.full(expert.shape, TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        won = valid & (expert == tl.min(tl.where(valid & (keys == tl.max(keys)), expert, GROUPS * MEMBERS)))
        keys, ranks = tl.where(won, -(2**31), keys), tl.where(won, rank, ranks)
    if NORMALIZE:
        scores /= tl.sum(tl.where(ranks < TOP_K, scores, 0.0)) + 1e-20
    if gains is not None:
        scores *= tl.load(gains + expert, valid, 0.0)
    tl.store(topk_ids + token * TOP_K + ranks, tl.where(is_padding, -1, expert), ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, scores * scale, ranks < TOP_K)


def _logits(x: Rows, gate: Tensor) -> Tensor:
    """Their terms, as `[token, split, expert]`. They are float32, since rounding would change which experts win."""
    if suits_gemv(len(x), gate):
        return gemv(x, gate, out_dtype=torch.float32)[:, None]
    x, (experts, inputs) = as_tensor(x), gate.shape
    depth = min(_SPLIT_BYTES // x.itemsize, padded(inputs))
    tiles, splits = triton.cdiv(experts, _TILE), triton.cdiv(inputs, depth)
    if splits <= _MAX_SPLITS and len(x) <= _MAX_TOKENS and tiles * splits * padded(len(x)) <= _MAX_PROGRAMS * _TILE:
        partials = x.new_empty(len(x), splits, experts, dtype=torch.float32)
        _split_logits[(tiles, splits, triton.cdiv(len(x), _TILE))](
            x.contiguous(), gate, partials, len(x), inputs, experts, _TILE, depth, **pdl_arguments(x.device)
        )
        return partials
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, gate.T, out_dtype=torch.float32)[:, None]
    return torch.mm(x.float(), gate.float().T)[:, None]


def route(
    x: Rows,
    gate: Tensor,
    bias: Tensor | None,
    routing: Routing,
    slot_mapping: Tensor | None = None,
    gains: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    logits = _logits(x, gate)
    weights = logits.new_empty(len(x), routing.top_k)
    topk_ids = torch.empty_like(weights, dtype=torch.int32)
    members, pad = len(gate) // routing.groups, triton.next_power_of_2
    _route[(len(x),)](
        logits, bias, gains, slot_mapping, weights, topk_ids, routing.scale, logits.shape[1], routing.groups,
        pad(routing.groups), members, pad(members), routing.top_k, routing.top_groups, routing.group_best,
        routing.sigmoid, routing.normalize, routing.biases_logits, num_warps=1, **pdl_arguments(logits.device),
    )  # fmt: skip
    return weights, topk_ids
