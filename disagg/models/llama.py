"""Llama, and the families that differ from it only in a detail of attention."""

from disagg.distributed.sharding import Shard
from disagg.kernels.interface import AttentionShape, Norm
from disagg.models.layers.attention import GroupedAttention
from disagg.models.layers.builder import Builder
from disagg.models.layers.decoder import Attention, Decoder
from disagg.models.loader.config import Config


class Llama(Decoder):
    def __init__(self, config: Config, build: Builder) -> None:
        layers, heads = config.num_hidden_layers, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        self.windows = [self.window(config, layer) for layer in range(layers)]
        layout = build.layout("gqa", layers, config.num_key_value_heads, head_dim)
        self.heads = build.query_heads(heads, layout.heads)
        self.attention = AttentionShape(layout, len(self.heads), frozenset(self.windows))
        self.rotary = build.rotary(config, head_dim)
        super().__init__(config, build)

    def make_attention(self, name: str, layer: int, inputs: int = 0) -> Attention:
        hidden, layout = self.config.hidden_size, self.attention.layout
        queries = self.heads.channels(layout.head_dim)
        keys = Shard(layout.heads, layout.own_heads).channels(layout.head_dim)
        qkv_bias, output_bias = self.biases()
        return GroupedAttention(
            self.build.kernels,
            qkv=self.build.linear(
                inputs or hidden, {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}, qkv_bias
            ),
            output=self.build.row_parallel_linear(f"{name}.o_proj", queries, hidden, output_bias),
            scale=layout.head_dim**-0.5,
            rotary=self.rotary,
            qk_norms=self.qk_norms(name),
            window=self.windows[layer],
        )

    def biases(self) -> tuple[bool, bool]:
        """Whether the QKV projection has a bias, and whether the output projection has one."""
        return self.config.attention_bias, self.config.attention_bias

    def qk_norms(self, name: str) -> tuple[Norm, Norm] | None:
        return None

    def window(self, config: Config, layer: int) -> int:
        return 0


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
        head_dim, eps = self.attention.layout.head_dim, self.config.rms_norm_eps
        return self.build.norm(f"{name}.q_norm", head_dim, eps), self.build.norm(f"{name}.k_norm", head_dim, eps)
