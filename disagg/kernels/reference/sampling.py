"""The sampler, by its definition: sort, cut, add noise, take the largest."""

import torch
from torch import Tensor

from disagg.kernels.interface import SamplingTensors
from disagg.kernels.noise import uniform
from disagg.protocol.sampling import NO_TOKEN


def sample(logits: Tensor, params: SamplingTensors, out: Tensor) -> None:
    best, tokens = logits.max(dim=-1)
    finite = best.isfinite()
    rows = (finite & (params.temperature > 0)).nonzero()[:, 0]
    if len(rows):
        tokens[rows] = _draw(logits[rows].float() - best[rows, None], SamplingTensors(*(each[rows] for each in params)))
    out.copy_(torch.where(finite, tokens, NO_TOKEN))


def _draw(logits: Tensor, params: SamplingTensors) -> Tensor:
    """Sample a token from each row of logits, whose largest must be 0."""
    vocab = logits.shape[1]
    scores = logits / params.temperature[:, None]
    floor = params.min_p.log()[:, None]
    if (params.top_k > 0).any() or (params.top_p < 1).any():
        ranked = scores.sort(dim=-1, descending=True).values
        top_k = torch.where(params.top_k > 0, params.top_k.clamp(max=vocab), vocab).long()
        floor = torch.maximum(floor, ranked.gather(1, top_k[:, None] - 1))
        weights = torch.where(ranked >= floor, ranked.exp(), 0).double()
        before = weights.cumsum(dim=-1) - weights
        kept = (before < params.top_p[:, None] * weights.sum(dim=-1, keepdim=True)).sum(dim=-1, keepdim=True)
        nucleus_floor = ranked.gather(1, (kept - 1).clamp(min=0))
        floor = torch.where(params.top_p[:, None] < 1, torch.maximum(floor, nucleus_floor), floor)
    ids = torch.arange(vocab, dtype=torch.int32, device=logits.device)
    u = uniform(ids, params.keys[:, :1], params.keys[:, 1:]).clamp(max=1 - 2.0**-24)
    gumbel = -(-torch.log1p(-u)).log()
    return torch.where(scores >= floor, scores + gumbel, -torch.inf).argmax(dim=-1)
