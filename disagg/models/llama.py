"""Llama, and the families that differ from it only in a detail of attention."""

from dataclasses import replace

from disagg.distributed.sharding import Shard
from disagg.kernels.interface import AttentionShape, Linear, Norm, Rotary
from disagg.models.layers.attention import GroupedAttention
from disagg.models.layers.builder import Builder
from disagg.models.layers.decoder import Decoder
from disagg.models.layers.partial_rotary import partial_rotary, qkv_order
from disagg.models.loader.config import Config


class Llama(Decoder):
    def __init__(self, config: Config, build: Builder) -> None:
        layers, heads = config.num_hidden_layers, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        self.windows = [self.window(config, layer) for layer in range(layers)]
        layout = build.layout("gqa", layers, config.num_key_value_heads, head_dim)
        self.heads = build.query_heads(heads, layout.heads)
        self.attention = AttentionShape(layout, len(self.heads), frozenset(self.windows))
        self.rotary = self.make_rotary(config, build)
        super().__init__(config, build)

    def make_rotary(self, config: Config, build: Builder) -> Rotary:
        return build.rotary(config, self.attention.layout.head_dim)

    def make_attention(self, name: str, layer: int, inputs: int = 0) -> GroupedAttention:
        hidden, layout = self.config.hidden_size, self.attention.layout
        queries = self.heads.channels(layout.head_dim)
        keys = Shard(layout.heads, layout.own_heads).channels(layout.head_dim)
        _, output_bias = self.biases()
        return GroupedAttention(
            self.build.kernels,
            qkv=self.make_qkv(name, inputs or hidden, queries, keys),
            output=self.build.row_parallel_linear(f"{name}.o_proj", queries, hidden, output_bias),
            scale=layout.head_dim**-0.5,
            rotary=self.rotary,
            qk_norms=self.qk_norms(name),
            window=self.window(self.config, layer),
        )

    def make_qkv(self, name: str, inputs: int, queries: Shard, keys: Shard) -> Linear:
        bias, _ = self.biases()
        return self.build.linear(
            inputs, {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}, bias
        )

    def biases(self) -> tuple[bool, bool]:
        """Whether the QKV projection has a bias, and whether the output projection has one."""
        return self.config.attention_bias, self.config.attention_bias

    def qk_norms(self, name: str) -> tuple[Norm, Norm] | None:
        return None

    def head_norms(self, name: str) -> tuple[Norm, Norm]:
        head_dim, eps = self.attention.layout.head_dim, self.config.rms_norm_eps
        return self.build.norm(f"{name}.q_norm", head_dim, eps), self.build.norm(f"{name}.k_norm", head_dim, eps)

    def window(self, config: Config, layer: int) -> int:
        return 0


class PartlyRotatedLlama(Llama):
    """Llama with RoPE on only the first channels of each head."""

    def make_rotary(self, config: Config, build: Builder) -> Rotary:
        rotary, self._head_order = partial_rotary(config, build, self.attention.layout.head_dim)
        self._qkv_order = qkv_order(self._head_order, len(self.heads), len(self.attention.layout.own_heads))
        return rotary

    def make_attention(self, name: str, layer: int, inputs: int = 0) -> GroupedAttention:
        attention, order = super().make_attention(name, layer, inputs), self._qkv_order
        for norm in attention.qk_norms or ():
            norm.weight.copy_(norm.weight[self._head_order])
        return replace(attention, qkv=lambda x: attention.qkv(x).index_select(1, order))


class Mistral(Llama):
    """Llama with a sliding window, on every layer unless the config has `layer_types`."""

    def biases(self) -> tuple[bool, bool]:
        return False, False

    def window(self, config: Config, layer: int) -> int:
        layer_types = getattr(config, "layer_types", None)
        return 0 if layer_types and layer_types[layer] != "sliding_attention" else config.sliding_window or 0


class Qwen2(Mistral):
    def biases(self) -> tuple[bool, bool]:
        return True, False


class Qwen3(Mistral):
    biases = Llama.biases

    def qk_norms(self, name: str) -> tuple[Norm, Norm] | None:
        return self.head_norms(name)
