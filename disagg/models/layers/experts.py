"""A mixture of experts in place of an MLP."""

import torch
from torch import Tensor

from disagg.kernels.interface import AttentionMetadata, Linear, Routing, Rows
from disagg.models.layers.builder import Builder
from disagg.models.loader.matrices import load_fused, load_stacked

_PROJECTIONS, _MIXTRALS_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Experts:
    """A few routed experts for each token, added to any shared experts.

    Each rank holds a slice of every expert, so the result still needs an all-reduce. So must the result of `shared`.
    That is scaled by the sigmoid of `shared_gate`, if there is one.
    """

    def __init__(
        self,
        name: str,
        build: Builder,
        routing: Routing,
        count: int,
        hidden: int,
        inner: int,
        shared: Linear | None = None,
        shared_gate: Linear | None = None,
    ) -> None:
        self.kernels, self.routing, self.shared, self.shared_gate = build.kernels, routing, shared, shared_gate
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

    def __call__(self, x: Rows, metadata: AttentionMetadata) -> Tensor:
        routed = self.kernels.route(x, self.gate, self.bias, self.routing, metadata.slot_mapping)
        shared = [layer(x) for layer in (self.shared, self.shared_gate) if layer]
        return self.kernels.experts(x, self.gate_up, self.down, *routed, *shared)
