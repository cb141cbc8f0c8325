"""The sampler, by its definition: sort, cut, add noise, take the largest."""

import torch
from torch import Tensor

from disagg.kernels.interface import SamplingTensors
from disagg.kernels.noise import uniform
from disagg.protocol.sampling import NO_TOKEN


def sample(logits: Tensor, knobs: SamplingTensors, out: Tensor) -> None:
    best, tokens = logits.max(dim=-1)
    finite = best.isfinite()
    rows = (finite & (knobs.temperature > 0)).nonzero()[:, 0]
    if len(rows):
        tokens[rows] = _draw(logits[rows].float() - best[rows, None], SamplingTensors(*(knob[rows] for knob in knobs)))
    out.copy_(torch.where(finite, tokens, NO_TOKEN))


def _draw(logits: Tensor, knobs: SamplingTensors) -> Tensor:
    """Each row's largest logit is 0."""
    vocab = logits.shape[1]
    scores = logits / knobs.temperature[:, None]
    floor = knobs.min_p.log()[:, None]
    if (knobs.top_k > 0).any() or (knobs.top_p < 1).any():
        ranked = scores.sort(dim=-1, descending=True).values
        top_k = torch.where(knobs.top_k > 0, knobs.top_k.clamp(max=vocab), vocab).long()
        floor = torch.maximum(floor, ranked.gather(1, top_k[:, None] - 1))
        mass = torch.where(ranked >= floor, ranked.exp(), 0).double()
        before = mass.cumsum(dim=-1) - mass
        kept = (before < knobs.top_p[:, None] * mass.sum(dim=-1, keepdim=True)).sum(dim=-1, keepdim=True)
        nucleus_floor = ranked.gather(1, (kept - 1).clamp(min=0))
        floor = torch.where(knobs.top_p[:, None] < 1, torch.maximum(floor, nucleus_floor), floor)
    ids = torch.arange(vocab, dtype=torch.int32, device=logits.device)
    u = uniform(ids, knobs.keys[:, :1], knobs.keys[:, 1:]).clamp(max=1 - 2.0**-24)
    gumbel = -(-torch.log1p(-u)).log()
    return torch.where(scores >= floor, scores + gumbel, -torch.inf).argmax(dim=-1)
