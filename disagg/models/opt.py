"""OPT. Only its 350M model norms after each branch, and has embeddings smaller than its hidden size."""

from collections.abc import Iterable

from torch import Tensor

from disagg.kernels.interface import AttentionMetadata, AttentionShape, Layer
from disagg.models.interface import Model
from disagg.models.layers.activations import activation
from disagg.models.layers.attention import GroupedAttention
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import Config

_EPS = 1e-5
_UNUSED_POSITIONS = 2  # the position table starts with this many unused rows


def _unchanged(x: Tensor) -> Tensor:
    return x


class DecoderLayer:
    def __init__(self, name: str, config: Config, build: Builder) -> None:
        hidden, bias, affine = config.hidden_size, config.enable_bias, config.layer_norm_elementwise_affine
        heads, inner = build.tp_group.shard(hidden), build.tp_group.shard(config.ffn_dim)
        self.attention = GroupedAttention(
            build.kernels,
            qkv=build.linear(hidden, {f"{name}.self_attn.{part}_proj": heads for part in "qkv"}, bias),
            output=build.row_parallel_linear(f"{name}.self_attn.out_proj", heads, hidden, bias),
            scale=(hidden // config.num_attention_heads) ** -0.5,
        )
        self.attention_norm = build.layer_norm(f"{name}.self_attn_layer_norm", hidden, _EPS, affine)
        self.up = build.linear(hidden, {f"{name}.fc1": inner}, bias)
        self.down = build.row_parallel_linear(f"{name}.fc2", inner, hidden, bias)
        self.mlp_norm = build.layer_norm(f"{name}.final_layer_norm", hidden, _EPS, affine)
        self.activation = activation(config.activation_function)
        self.norm_first = config.do_layer_norm_before

    def __call__(self, x: Tensor, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        if self.norm_first:
            x = x + self.attention(self.attention_norm(x), cache, metadata)
            return x + self.down(self.activation(self.up(self.mlp_norm(x))))
        x = self.attention_norm(x + self.attention(x, cache, metadata))
        return self.mlp_norm(x + self.down(self.activation(self.up(x))))


class OPT(Model):
    def __init__(self, config: Config, build: Builder) -> None:
        name, hidden, embed_dim = "model.decoder", config.hidden_size, config.word_embed_proj_dim
        layers, heads = config.num_hidden_layers, config.num_attention_heads
        layout = build.layout("gqa", layers, heads, hidden // heads)
        self.attention = AttentionShape(layout, len(build.query_heads(heads, heads)))
        self.embed, self.head = build.vocabulary(f"{name}.embed_tokens.weight", config, embed_dim)
        rows = config.max_position_embeddings + _UNUSED_POSITIONS
        self.positions = build.weights.take(f"{name}.embed_positions.weight", rows, hidden)[_UNUSED_POSITIONS:]
        self.layers = [DecoderLayer(f"{name}.layers.{layer}", config, build) for layer in range(layers)]
        self.project_in: Layer = _unchanged
        self.project_out: Layer = _unchanged
        self.norm: Layer = _unchanged
        if embed_dim != hidden:
            self.project_in = build.linear(embed_dim, {f"{name}.project_in": hidden})
            self.project_out = build.linear(hidden, {f"{name}.project_out": embed_dim})
        if config.do_layer_norm_before and not config._remove_final_layer_norm:
            self.norm = build.layer_norm(f"{name}.final_layer_norm", hidden, _EPS, config.layer_norm_elementwise_affine)
        else:
            build.weights.ignore(r"decoder\.final_layer_norm\..*")

    def forward(self, tokens: Tensor, metadata: AttentionMetadata, caches: Iterable[Tensor]) -> Tensor:
        x = self.project_in(self.embed(tokens)) + self.positions.index_select(0, metadata.positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cache, metadata)
        return self.project_out(self.norm(x))
