"""Mixtral and Qwen3-MoE: grouped-query attention, and experts chosen by a softmax."""

from disagg.kernels.interface import Routing
from disagg.models.layers.decoder import Mlp
from disagg.models.layers.experts import Experts
from disagg.models.llama import Mistral, Qwen3
from disagg.models.loader.config import Config


class Mixtral(Mistral):
    def make_mlp(self, name: str, layer: int) -> Mlp:
        config, build = self.config, self.build
        if not build.weights.has_layer(f"{name}.gate"):  # the name in published checkpoints
            name = name.removesuffix("mlp") + "block_sparse_moe"
        sizes = config.num_local_experts, config.hidden_size, config.intermediate_size
        return Experts(name, build, self.routing(), *sizes)

    def routing(self) -> Routing:
        return Routing(self.config.num_experts_per_tok, normalize=True)


def has_experts(config: Config, layer: int) -> bool:
    """Whether this layer of one of Qwen's models has experts, and not a dense MLP."""
    return not (layer in config.mlp_only_layers or not config.num_experts or (layer + 1) % config.decoder_sparse_step)


class Qwen3Moe(Qwen3):
    def make_mlp(self, name: str, layer: int) -> Mlp:
        config, build = self.config, self.build
        if not has_experts(config, layer):
            return super().make_mlp(name, layer)
        routing = Routing(config.num_experts_per_tok, normalize=config.norm_topk_prob)
        return Experts(name, build, routing, config.num_experts, config.hidden_size, config.moe_intermediate_size)
