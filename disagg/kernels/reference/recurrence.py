"""The gated delta rule, a tile of tokens at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import Norm
from disagg.kernels.recurrence import TILE, UNIT_EPS, DeltaRule, RecurrentSpans
from disagg.kernels.reference.rows import rms_norm

_SPANS_AT_ONCE = 16  # bounds the gathered states


def recur(x: Tensor, gates: Tensor, rule: DeltaRule, cache: Tensor, work: RecurrentSpans, out: Tensor) -> None:
    spans, at_once = work.spans[: int(work.counts[0])].long(), 1 if work.tile == TILE else _SPANS_AT_ONCE
    for index in range(0, len(spans), at_once):
        first, count, kept, read, write = spans[index : index + at_once].T
        places = torch.arange(int(count.max()), device=x.device)
        rows, real = first[:, None] + places.minimum(count[:, None] - 1), places < count[:, None]
        matrices, history = rule.shape.views(cache)
        state, before = matrices[read].flatten(1, 2), history[read]
        state[read < 0], before[read < 0] = 0, 0
        q, k, v, history[write] = _convolve(x[rows], before, kept, rule)
        b, a = gates[rows].float().mT.chunk(2, dim=1)
        g = rule.rates[:, None] * F.softplus(a + rule.biases[:, None])
        inputs = q, k, v, b.sigmoid(), g, (places < kept[:, None])[:, None]
        tiles = [_solve(state, *tile) for tile in zip(*(each.split(TILE, dim=2) for each in inputs), strict=True)]
        matrices[write] = state.view(-1, *matrices.shape[1:])
        out[rows[real]] = torch.cat(tiles, dim=2).transpose(1, 2)[real].to(out.dtype)


def gated_norm(x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
    return rms_norm(x, norm)[0].flatten(1) * F.silu(gate)


def _convolve(x: Tensor, before: Tensor, kept: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries, keys and values as `[span, value head, token, width]`, and the history after `kept` tokens."""
    shape, tokens, earlier = rule.shape, x.shape[1], before.shape[2]

    def by_head(channels: Tensor) -> Tensor:
        parts = channels.split([shape.heads * width for width in shape.widths], dim=-1)
        return torch.cat([part.unflatten(-1, (shape.heads, -1)) for part in parts], dim=-1).transpose(-3, -2)

    inputs, taps = torch.cat([before, by_head(x)], dim=2), by_head(rule.taps.T).float()
    mixed = torch.stack([inputs[:, :, i : i + tokens] * taps[:, i, None] for i in range(earlier + 1)]).sum(dim=0)
    q, k, v = F.silu(mixed).split(shape.widths, dim=-1)
    q, k = ((y * (y.square().sum(-1, True) + UNIT_EPS).rsqrt()).repeat_interleave(shape.group, dim=1) for y in (q, k))
    v = v.unflatten(-1, (shape.group, -1)).transpose(2, 3).flatten(1, 2)
    last = kept[:, None, None, None] + torch.arange(earlier, device=x.device)[:, None]
    return q * shape.key_width**-0.5, k, v, inputs.take_along_dim(last, dim=2)


def _solve(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, kept: Tensor) -> Tensor:
    """A tile's outputs. Each token's `u` depends on those before it, which makes a triangular system."""
    total, final = g.cumsum(dim=-1)[..., None], (g * kept).sum(dim=-1)[..., None, None]
    decay = (total - total.mT).clamp(max=0).exp().tril()
    by_key, by_query = (torch.cat([k, q], dim=2) @ state).chunk(2, dim=2)
    u = beta[..., None] * (v - total.exp() * by_key)
    if k.shape[2] > 1:
        u = torch.linalg.solve_triangular(beta[..., None] * (k @ k.mT) * decay, u, upper=False, unitriangular=True)
    written = k * (final - total).clamp(max=0).exp()
    state.mul_(final.exp()).flatten(0, 1).baddbmm_(
        written.mT.flatten(0, 1), u.masked_fill(~kept[..., None], 0).flatten(0, 1)
    )
    return total.exp() * by_query + ((q @ k.mT) * decay) @ u
