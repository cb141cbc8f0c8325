"""GPT-2: learned positions, layer norms, and matrices stored `[in, out]`."""

from collections.abc import Iterable

from torch import Tensor

from disagg.distributed.sharding import Shard
from disagg.kernels.interface import AttentionMetadata, AttentionShape, Layer, Linear
from disagg.models.interface import Model
from disagg.models.layers.activations import activation
from disagg.models.layers.attention import GroupedAttention
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import Config


class DecoderLayer:
    def __init__(self, layer: int, config: Config, build: Builder) -> None:
        name, hidden, eps = f"transformer.h.{layer}", config.n_embd, config.layer_norm_epsilon
        inner, heads = build.tp_group.shard(config.n_inner or 4 * hidden), build.tp_group.shard(hidden)

        def column_parallel(part: str, outputs: Shard) -> Linear:
            matrix = build.weights.take(f"{name}.{part}.weight", hidden, outputs)
            return build.kernels.linear(matrix.T, build.weights.take(f"{name}.{part}.bias", outputs))

        def row_parallel(part: str, inputs: Shard) -> Layer:
            return build.row_parallel_linear(f"{name}.{part}", inputs, hidden, bias=True, transposed=True)

        scale = (hidden // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        self.attention_norm = build.layer_norm(f"{name}.ln_1", hidden, eps)
        self.attention = GroupedAttention(
            build.kernels,
            qkv=column_parallel("attn.c_attn", heads.repeated(3)),
            output=row_parallel("attn.c_proj", heads),
            scale=scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        )
        self.mlp_norm = build.layer_norm(f"{name}.ln_2", hidden, eps)
        self.up, self.down = column_parallel("mlp.c_fc", inner), row_parallel("mlp.c_proj", inner)
        self.activation = activation(config.activation_function)

    def __call__(self, x: Tensor, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cache, metadata)
        return x + self.down(self.activation(self.up(self.mlp_norm(x))))


class GPT2(Model):
    def __init__(self, config: Config, build: Builder) -> None:
        hidden, heads = config.n_embd, config.n_head
        layout = build.layout("gqa", config.n_layer, heads, hidden // heads)
        self.attention = AttentionShape(layout, len(build.query_heads(heads, heads)))
        self.embed, self.head = build.vocabulary("transformer.wte.weight", config, hidden)
        self.positions = build.weights.take("transformer.wpe.weight", config.n_positions, hidden)
        self.layers = [DecoderLayer(layer, config, build) for layer in range(config.n_layer)]
        self.norm = build.layer_norm("transformer.ln_f", hidden, config.layer_norm_epsilon)

    def forward(self, tokens: Tensor, metadata: AttentionMetadata, caches: Iterable[Tensor]) -> Tensor:
        x = self.embed(tokens) + self.positions.index_select(0, metadata.positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cache, metadata)
        return self.norm(x)
