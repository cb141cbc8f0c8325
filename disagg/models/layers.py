"""What the families share: the model's interface, and its small layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from disagg.kernels.interface import AttentionMetadata, AttentionShape, Kernels, Layer, Norm, Rotary
from disagg.models.config import Config
from disagg.models.weights import Weights
from disagg.protocol.errors import DisaggError
from disagg.protocol.layout import KVLayout

MAX_HEAD_WIDTH = 256

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")
_ACTIVATIONS: dict[str, Layer] = {
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
    "gelu": F.gelu,
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(F.gelu, approximate="tanh")),
}


class Model(ABC):
    attention: AttentionShape
    head: Layer  # hidden states to logits

    @abstractmethod
    def forward(self, tokens: Tensor, metadata: AttentionMetadata, caches: Sequence[Tensor]) -> Tensor:
        """The last hidden state of each of a step's tokens."""


@dataclass(frozen=True)
class Builder:
    """Makes layers from named weights."""

    weights: Weights
    kernels: Kernels
    block_size: int
    max_positions: int

    @property
    def dtype_name(self) -> str:
        return str(self.weights.dtype).removeprefix("torch.")

    def gqa_layout(self, layers: int, heads: int, width: int) -> KVLayout:
        if width > MAX_HEAD_WIDTH or width % 2:
            raise DisaggError(f"heads of width {width} are not supported: only even widths up to {MAX_HEAD_WIDTH} are")
        return KVLayout(
            kind="gqa", layers=layers, heads=heads, width=width, dtype=self.dtype_name, block_size=self.block_size
        )

    def linear(self, inputs: int, outputs: dict[str, int], bias: bool | dict[str, bool] = False) -> Layer:
        """Projections of one input, by name and width, merged into one product. `bias` is for all, or for each."""
        take = self.weights.take
        matrix = self.weights.empty(sum(outputs.values()), inputs)
        for name, rows in zip(outputs, matrix.split(list(outputs.values())), strict=True):
            self.weights.fill(f"{name}.weight", rows)
        biased = bias if isinstance(bias, dict) else dict.fromkeys(outputs, bias)
        biases = [take(f"{name}.bias", n) if biased[name] else matrix.new_zeros(n) for name, n in outputs.items()]
        return self.kernels.linear(matrix, torch.cat(biases) if any(biased.values()) else None)

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.weights.take(f"{name}.weight", width), eps)

    def layer_norm(self, name: str, width: int, eps: float, affine: bool = True) -> Layer:
        weight, bias = (self.weights.take(f"{name}.{part}", width) if affine else None for part in ("weight", "bias"))
        return partial(F.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)

    def gated_mlp(self, name: str, width: int, inner: int, bias: bool = False) -> Layer:
        gate_up = self.linear(width, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias)
        down = self.linear(inner, {f"{name}.down_proj": width}, bias)
        gated_silu = self.kernels.gated_silu
        return lambda x: down(gated_silu(gate_up(x)))

    def vocabulary(self, name: str, config: Config, width: int) -> tuple[Tensor, Layer]:
        """The embedding table and the head. When they are tied, a checkpoint may hold either or both."""
        shape, head_name = (config.vocab_size, width), "lm_head.weight"
        tied, has_head = config.tie_word_embeddings, self.weights.has(head_name)
        if tied and has_head and not self.weights.has(name):
            name, has_head = head_name, False
        table = self.weights.take(name, *shape)
        head = self.weights.take(head_name, *shape) if has_head or not tied else table
        return table, self.kernels.linear(table if head is table or (tied and torch.equal(head, table)) else head)

    def rotary(self, config: Config, width: int, interleaved: bool = False) -> Rotary:
        rope = config.rope_parameters
        if rope["rope_type"] not in _ROPE_TYPES:
            raise DisaggError(f"RoPE scaling {rope['rope_type']!r} is not supported, only {', '.join(_ROPE_TYPES)}")
        if rope.get("partial_rotary_factor", 1.0) != 1.0:
            raise DisaggError("a partial_rotary_factor other than 1 is not supported")
        if rope["rope_type"] == "default":
            frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0
        else:
            frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        angles = torch.outer(torch.arange(self.max_positions, dtype=torch.float32), frequencies)
        return Rotary((torch.cat([angles.cos(), angles.sin()], dim=1) * gain).to(self.weights.device), interleaved)


def activation(name: str) -> Layer:
    if name not in _ACTIVATIONS:
        raise DisaggError(f"the activation {name!r} is not supported, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class GroupedAttention:
    kernels: Kernels
    qkv: Layer
    output: Layer
    scale: float
    rotary: Rotary | None = None
    qk_norms: tuple[Norm, Norm] | None = None
    window: int = 0

    def __call__(self, x: Tensor, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        qkv = self.qkv(x).view(len(x), -1, metadata.layout.width)
        q = self.kernels.write_kv(qkv, cache, metadata, self.rotary, self.qk_norms)
        return self.output(self.kernels.attend(q, cache, metadata, self.scale, self.window).flatten(1))
