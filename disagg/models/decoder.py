"""The pre-norm RMS decoder that Llama's and DeepSeek's relatives all are."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from disagg.kernels.interface import AttentionMetadata, Layer, Norm
from disagg.models.config import Config
from disagg.models.layers import Builder, Model
from disagg.protocol.errors import DisaggError

Attention = Callable[[Tensor, Tensor, AttentionMetadata], Tensor]


class Block(NamedTuple):
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Layer


class Decoder(Model):
    def __init__(self, config: Config, build: Builder) -> None:
        if config.hidden_act not in ("silu", "swish"):
            raise DisaggError(f"the activation {config.hidden_act!r} is not supported in this family, only silu")
        self.config, self.build = config, build
        width, eps = config.hidden_size, config.rms_norm_eps
        self.embed, self.head = build.vocabulary("model.embed_tokens.weight", config, width)
        self.blocks = [
            Block(
                build.norm(f"model.layers.{layer}.input_layernorm", width, eps),
                self.make_attention(f"model.layers.{layer}.self_attn", layer),
                build.norm(f"model.layers.{layer}.post_attention_layernorm", width, eps),
                self.make_mlp(f"model.layers.{layer}.mlp", layer),
            )
            for layer in range(config.num_hidden_layers)
        ]
        self.norm = build.norm("model.norm", width, eps)

    @abstractmethod
    def make_attention(self, name: str, layer: int) -> Attention: ...

    def make_mlp(self, name: str, layer: int) -> Layer:
        config = self.config
        bias = getattr(config, "mlp_bias", False)
        return self.build.summed(self.build.partial_gated_mlp(name, config.hidden_size, config.intermediate_size, bias))

    def forward(self, tokens: Tensor, metadata: AttentionMetadata, caches: Iterable[Tensor]) -> Tensor:
        # Each branch's output is added to the residual by the next norm, which reads both anyway.
        rms_norm = self.build.kernels.rms_norm
        x, residual = self.embed(tokens), None
        for block, cache in zip(self.blocks, caches, strict=True):
            x, residual = rms_norm(x, block.attention_norm, residual)
            x = block.attention(x, cache, metadata)
            x, residual = rms_norm(x, block.mlp_norm, residual)
            x = block.mlp(x)
        return rms_norm(x, self.norm, residual)[0]
