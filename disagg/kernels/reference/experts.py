"""Choosing experts, and their products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import Routing
from disagg.kernels.quantized import Matrix, QuantizedMatrix
from disagg.kernels.reference.quantized import packed_product
from disagg.kernels.reference.rows import gated_silu


def route(x: Tensor, gate: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    logits = F.linear(x.float(), gate.float())
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=-1)
    merit = (scores if bias is None else scores + bias).unflatten(1, (routing.groups, -1))
    group_merit = merit.topk(routing.group_best, dim=-1).values.sum(dim=-1)
    closed = torch.ones_like(group_merit, dtype=torch.bool)
    closed.scatter_(1, group_merit.topk(routing.top_groups, dim=-1).indices, False)
    chosen = merit.masked_fill(closed[..., None], -torch.inf).flatten(1).topk(routing.top_k, dim=-1).indices
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    return weights * routing.scale, chosen.int()


def experts(x: Tensor, gate_up: Matrix, down: Matrix, weights: Tensor, chosen: Tensor, base: Tensor) -> Tensor:
    out = base.to(torch.float32, copy=True)
    by_expert = chosen.flatten().argsort(stable=True)
    used, counts = chosen.unique(return_counts=True)
    for expert, picks in zip(used.tolist(), by_expert.split(counts.tolist()), strict=True):
        tokens = picks // chosen.shape[1]
        result = _product(gated_silu(_product(x[tokens], gate_up[expert])), down[expert])
        out.index_add_(0, tokens, result * weights.flatten()[picks, None])
    return out.to(x.dtype)


def _product(x: Tensor, weight: Matrix) -> Tensor:
    return packed_product(x, weight) if isinstance(weight, QuantizedMatrix) else F.linear(x, weight)
