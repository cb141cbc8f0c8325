"""A mixture of experts in place of an MLP."""

import torch
from torch import Tensor

from disagg.kernels.interface import Layer, Routing
from disagg.models.layers.builder import Builder
from disagg.models.loader.matrices import load_fused, load_stacked

_PROJECTIONS, _MIXTRALS_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Experts:
    """A few routed experts for each token, added to any shared experts.

    Each rank holds a slice of every expert, so the result still needs an all-reduce. So must the result of `shared`.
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
        weights, shard = build.weights, build.tp_group.shard(inner)
        self.gate = build.matrix(f"{name}.gate", count, hidden)
        bias = f"{name}.gate.e_score_correction_bias"
        self.bias = weights.take(bias, count, dtype=torch.float32) if routing.sigmoid else None
        if weights.has(f"{name}.experts.gate_up_proj"):
            self.gate_up = load_fused(weights, f"{name}.experts.gate_up_proj", count, shard.repeated(2), hidden)
            self.down = load_fused(weights, f"{name}.experts.down_proj", count, hidden, shard)
        else:
            gate, up, down = _MIXTRALS_PROJECTIONS if weights.has_layer(f"{name}.experts.0.w1") else _PROJECTIONS
            experts = [f"{name}.experts.{index}" for index in range(count)]
            self.gate_up = load_stacked(weights, [{f"{e}.{gate}": shard, f"{e}.{up}": shard} for e in experts], hidden)
            self.down = load_stacked(weights, [{f"{e}.{down}": hidden} for e in experts], shard)

    def __call__(self, x: Tensor) -> Tensor:
        topk_weights, topk_ids = self.kernels.route(x, self.gate, self.bias, self.routing)
        return self.kernels.experts(x, self.gate_up, self.down, topk_weights, topk_ids, self.shared(x))


def gated_shared_expert(name: str, build: Builder, hidden: int, inner: int) -> Layer:
    """Qwen's single shared expert, whose output is scaled by a gate for each token."""
    expert = build.unreduced_gated_mlp(f"{name}.shared_expert", hidden, inner)
    gate = build.kernels.linear(build.matrix(f"{name}.shared_expert_gate", 1, hidden))
    return lambda x: expert(x).mul_(gate(x).sigmoid())
