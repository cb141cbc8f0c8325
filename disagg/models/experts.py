"""A mixture of experts in place of an MLP."""

import torch
from torch import Tensor

from disagg.kernels.interface import Layer, Routing
from disagg.models.layers import Builder

_PROJECTIONS, _MIXTRALS_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Experts:
    """A few routed experts for each token, on top of any that all tokens share.

    A rank has a slice of each, so the result is its term of a sum, and `shared` must give such a term too.
    """

    def __init__(
        self,
        name: str,
        build: Builder,
        routing: Routing,
        count: int,
        hidden: int,
        inner: int,
        shared: Layer = torch.zeros_like,
    ) -> None:
        self.kernels, self.routing, self.shared = build.kernels, routing, shared
        weights, own = build.weights, build.group.share(inner)
        self.gate = weights.take(f"{name}.gate.weight", count, hidden)
        bias = f"{name}.gate.e_score_correction_bias"
        self.bias = weights.take(bias, count, dtype=torch.float32) if routing.sigmoid else None
        if weights.has(f"{name}.experts.gate_up_proj"):
            self.gate_up = weights.take(f"{name}.experts.gate_up_proj", count, own.repeated(2), hidden)
            self.down = weights.take(f"{name}.experts.down_proj", count, hidden, own)
        else:
            gate, up, down = _MIXTRALS_PROJECTIONS if weights.has(f"{name}.experts.0.w1.weight") else _PROJECTIONS
            self.gate_up, self.down = weights.empty(count, own.repeated(2), hidden), weights.empty(count, hidden, own)
            for index in range(count):
                for part, rows in zip((gate, up), self.gate_up[index].chunk(2), strict=True):
                    weights.fill(rows, f"{name}.experts.{index}.{part}.weight", own, hidden)
                weights.fill(self.down[index], f"{name}.experts.{index}.{down}.weight", hidden, own)

    def __call__(self, x: Tensor) -> Tensor:
        weights, chosen = self.kernels.route(x, self.gate, self.bias, self.routing)
        return self.kernels.experts(x, self.gate_up, self.down, weights, chosen, self.shared(x))


def gated_shared_expert(name: str, build: Builder, hidden: int, inner: int) -> Layer:
    """Qwen's one shared expert, which each token weighs for itself."""
    expert = build.partial_gated_mlp(f"{name}.shared_expert", hidden, inner)
    gate = build.linear(hidden, {f"{name}.shared_expert_gate": 1})
    return lambda x: expert(x).mul_(gate(x).sigmoid())
