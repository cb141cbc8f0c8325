"""A mixture of experts in place of an MLP."""

from functools import partial

import torch
from torch import Tensor

from disagg.config.errors import DisaggError
from disagg.distributed.collectives import TensorParallelGroup
from disagg.distributed.sharding import Shard
from disagg.kernels.interface import AttentionMetadata, Linear, Routing, Rows
from disagg.kernels.quantized import Matrix
from disagg.models.layers.builder import Builder
from disagg.models.loader.matrices import load_fused, load_stacked

_PROJECTIONS, _MIXTRALS_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Experts:
    """A few routed experts for each token, added to any shared experts.

    Each rank holds a slice of every expert, or some whole experts, so the result still needs an all-reduce. So must the
    result of `shared`. That is scaled by the sigmoid of `shared_gate`, if there is one.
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
        weights = build.weights
        self.gate = build.matrix(f"{name}.gate", count, hidden)
        if not weights.has(bias := f"{name}.e_score_correction_bias"):  # only MiniMax keeps it beside the gate
            bias = f"{name}.gate.e_score_correction_bias"
        self.bias = weights.take(bias, count, dtype=torch.float32) if routing.sigmoid else None
        self.gate_up, self.down, self.held = load_experts(f"{name}.experts", build, count, hidden, inner)

    def __call__(self, x: Rows, metadata: AttentionMetadata) -> Tensor:
        kernels, matrices = self.kernels, (self.gate_up, self.down)
        route = partial(kernels.route, x, self.gate, self.bias, self.routing, metadata.slot_mapping)
        if self.shared is None:
            return kernels.experts(x, *matrices, *route(), held=self.held)
        with kernels.side_stream(x) as wait:
            shared = self.shared(x), self.shared_gate(x) if self.shared_gate else None
        return kernels.experts(x, *matrices, *route(), *shared, held=self.held, wait_for_base=wait)


def divide_experts(ranks: TensorParallelGroup, count: int, inner: int) -> tuple[Shard, Shard]:
    """The experts that this rank holds, and its part of each one's intermediate dimension."""
    if not ranks.shape.has_whole_experts:
        return Shard(count, range(count)), ranks.shard(inner)
    if count < ranks.size:
        raise DisaggError(f"{count} experts are too few for {ranks.size} ranks: leave out --enable-expert-parallel")
    return ranks.shard(count), Shard(inner, range(inner))


def load_experts(name: str, build: Builder, count: int, hidden: int, inner: int) -> tuple[Matrix, Matrix, Shard]:
    """This rank's merged gate and up projections, its down projections, and which experts they belong to."""
    weights, (held, shard) = build.weights, divide_experts(build.tp_group, count, inner)
    if weights.has(f"{name}.gate_up_proj"):
        gate_up = load_fused(weights, f"{name}.gate_up_proj", held, shard.repeated(2), hidden)
        return gate_up, load_fused(weights, f"{name}.down_proj", held, hidden, shard), held
    gate, up, down = _MIXTRALS_PROJECTIONS if weights.has_layer(f"{name}.0.w1") else _PROJECTIONS
    experts = [f"{name}.{index}" for index in held.local]
    with weights.reading_only(name, held):
        gate_up = load_stacked(weights, [{f"{each}.{gate}": shard, f"{each}.{up}": shard} for each in experts], hidden)
        return gate_up, load_stacked(weights, [{f"{each}.{down}": hidden} for each in experts], shard), held
