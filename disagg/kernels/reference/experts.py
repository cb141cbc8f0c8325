"""Routing tokens to experts, and running the experts."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.distributed.sharding import Shard
from disagg.kernels.activation import SILU, Activation
from disagg.kernels.interface import Routing, Rows, as_tensor
from disagg.kernels.quantized import Matrix, QuantizedMatrix
from disagg.kernels.reference.quantized import quantized_matmul
from disagg.kernels.reference.rows import activate


def route(
    x: Rows,
    gate: Tensor,
    bias: Tensor | None,
    routing: Routing,
    slot_mapping: Tensor | None = None,
    gains: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    logits = F.linear(as_tensor(x).float(), gate.float())
    if routing.biases_logits and bias is not None:
        logits, bias = logits + bias, None
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=-1)
    biased = (scores if bias is None else scores + bias).unflatten(1, (routing.groups, -1))
    group_scores = biased.topk(routing.group_best, dim=-1).values.sum(dim=-1)
    closed = torch.ones_like(group_scores, dtype=torch.bool)
    closed.scatter_(1, group_scores.topk(routing.top_groups, dim=-1).indices, False)
    topk_ids = biased.masked_fill(closed[..., None], -torch.inf).flatten(1).topk(routing.top_k, dim=-1).indices
    topk_weights = scores.gather(1, topk_ids)
    if routing.normalize:
        topk_weights = topk_weights / (topk_weights.sum(dim=-1, keepdim=True) + 1e-20)
    if gains is not None:
        topk_weights = topk_weights * gains[topk_ids]
    return topk_weights * routing.scale, topk_ids.int()


def side_stream(x: Rows) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)


def experts(
    x: Rows,
    gate_up: Matrix,
    down: Matrix,
    topk_weights: Tensor,
    topk_ids: Tensor,
    base: Tensor | None = None,
    base_gate: Tensor | None = None,
    activation: Activation = SILU,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
    held: Shard | None = None,
    wait_for_base: Callable[[], None] = lambda: None,
) -> Tensor:
    x = as_tensor(x)
    wait_for_base()
    out = torch.zeros_like(x, dtype=torch.float32) if base is None else base.to(torch.float32, copy=True)
    if base_gate is not None:
        out *= base_gate.float().sigmoid()
    by_expert = topk_ids.flatten().argsort(stable=True)
    used, counts = topk_ids.unique(return_counts=True)
    for expert, row_ids in zip(used.tolist(), by_expert.split(counts.tolist()), strict=True):
        if held is not None and expert not in held.local:
            continue
        tokens, index = row_ids // topk_ids.shape[1], expert - (held.local.start if held else 0)
        inner = activate(_matmul(x[tokens], gate_up, biases[0], index), activation)
        result = _matmul(inner, down, biases[1], index)
        out.index_add_(0, tokens, result * topk_weights.flatten()[row_ids, None])
    return out.to(x.dtype)


def _matmul(x: Tensor, stack: Matrix, biases: Tensor | None, expert: int) -> Tensor:
    weight = stack[expert]
    out = quantized_matmul(x, weight) if isinstance(weight, QuantizedMatrix) else F.linear(x, weight)
    return out if biases is None else out.add_(biases[expert])
