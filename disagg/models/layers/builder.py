"""Builds a model's layers from its named weights, sharded for this rank."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from disagg.config.errors import DisaggError
from disagg.config.kv_formats import Format
from disagg.distributed.collectives import TensorParallelGroup
from disagg.distributed.sharding import Dimension, Shard, local_size
from disagg.kernels.activation import SILU, Activation
from disagg.kernels.interface import IndexShape, Kernels, Layer, Linear, Norm, Rotary
from disagg.kernels.quantized import QuantizedMatrix
from disagg.models.loader.config import Config
from disagg.models.loader.matrices import Projections, load_dequantized, load_merged
from disagg.models.loader.weights import Weights
from disagg.protocol.layout import Kind, KVLayout, Owner

MAX_HEAD_DIM = 512

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


@dataclass(frozen=True)
class Builder:
    weights: Weights
    kernels: Kernels
    kv_format: Format
    block_size: int
    max_positions: int
    owner: Owner = "target"

    @property
    def tp_group(self) -> TensorParallelGroup:
        return self.weights.tp_group

    def layout(self, kind: Kind, layers: int, heads: int, head_dim: int, rope_head_dim: int = 0) -> KVLayout:
        if kind == "gqa" and (head_dim > MAX_HEAD_DIM or head_dim % 2):
            raise DisaggError(f"heads of width {head_dim} are not supported: only even widths up to {MAX_HEAD_DIM} are")
        layout = KVLayout(
            kind=kind,
            layers=layers,
            heads=heads,
            head_dim=head_dim,
            rope_head_dim=rope_head_dim,
            dtype=str(self.weights.dtype).removeprefix("torch."),
            format=self.kv_format,
            block_size=self.block_size,
            shard=(self.tp_group.rank, self.tp_group.size),
            owner=self.owner,
            context_ranks=self.tp_group.context.size,
        )
        layout.check()
        return layout

    def index_shape(self, layers: int, head_dim: int, budget: int, pooled: int = 1) -> IndexShape:
        """The shape of an indexer. Every rank has all its keys.

        Keys that are not pooled are FP8 if the KV is. So are those of a quantised checkpoint, except in float32:
        DeepSeek trained and serves its indexer in FP8, and reading the keys takes most of a long decode.
        """
        if self.kv_format == "kvarn4":
            raise DisaggError("--kv-cache-dtype kvarn4 does not work with sparse attention: give fp8 or auto")
        if min(head_dim, budget, pooled) < 1:
            raise DisaggError(f"an indexer cannot have heads of width {head_dim} and a budget of {budget} tokens")
        is_quantized = self.weights.quantization is not None and self.weights.dtype != torch.float32
        build = replace(self, kv_format="fp8" if pooled == 1 and (is_quantized or self.kv_format == "fp8") else "plain")
        return IndexShape(build.layout("index", layers, 1, head_dim), budget, pooled)

    def query_heads(self, heads: int, key_heads: int) -> Shard:
        usable = [n for n in range(1, heads + 1) if heads % n == 0 and (key_heads % n == 0 or n % key_heads == 0)]
        if self.tp_group.size not in usable:
            raise DisaggError(
                f"{heads} query heads and {key_heads} KV heads do not split over {self.tp_group.size} ranks: "
                f"give a --tensor-parallel-size of {', '.join(map(str, usable))}"
            )
        return self.tp_group.shard(heads)

    def linear(
        self,
        inputs: int,
        outputs: Projections,
        bias: bool | dict[str, bool] = False,
        transposed: bool = False,
        activation: Activation | None = None,
    ) -> Linear:
        """A column-parallel linear layer, which merges several projections of one input into one matmul.

        `outputs` gives each projection's name and size. `bias` applies to all of them, or is given for each by name.
        With an `activation`, they are a gate and an up projection, and the layer gives the activation of the two.
        """
        biased, biases = bias if isinstance(bias, dict) else dict.fromkeys(outputs, bias), None
        if any(biased.values()):
            sizes = [local_size(width) for width in outputs.values()]
            biases = self.weights.empty(sum(sizes)).zero_()
            for (name, width), part_bias in zip(outputs.items(), biases.split(sizes), strict=True):
                if biased[name]:
                    self.weights.fill(part_bias, f"{name}.bias", width)
        return self._merged_linear(inputs, outputs, biases, transposed, activation)

    def row_parallel_linear(
        self, name: str, inputs: Shard, outputs: int, bias: bool, transposed: bool = False
    ) -> Layer:
        """A linear layer whose inputs are sharded over the ranks, followed by an all-reduce."""
        unreduced, all_reduce = (
            self._unreduced_linear(name, inputs, outputs, bias, transposed),
            self.tp_group.all_reduce,
        )
        return unreduced if self.tp_group.size == 1 else lambda x: all_reduce(unreduced(x))

    def _unreduced_linear(self, name: str, inputs: Shard, outputs: int, bias: bool, transposed: bool = False) -> Layer:
        """This rank's term of a row-parallel linear layer. Only rank 0 adds the bias."""
        part_bias = self.weights.take(f"{name}.bias", outputs) if bias else None
        return self._merged_linear(inputs, {name: outputs}, part_bias if self.tp_group.rank == 0 else None, transposed)

    def _merged_linear(
        self,
        inputs: Dimension,
        outputs: Projections,
        biases: Tensor | None,
        transposed: bool,
        activation: Activation | None = None,
    ) -> Linear:
        """Merge the projections into as few matmuls as possible, since those quantised differently cannot share one."""
        matrices, layers, first = list(load_merged(self.weights, outputs, inputs, transposed)), [], 0
        fused = activation if len(matrices) == 1 else None
        for matrix in matrices:
            rows = matrix.outputs if isinstance(matrix, QuantizedMatrix) else len(matrix)
            bias = None if biases is None else biases[first : first + rows]
            if isinstance(matrix, QuantizedMatrix):
                layers.append(self.kernels.quantized_linear(matrix, bias, fused))
            else:
                layers.append(self.kernels.linear(matrix, bias, fused))
            first += rows
        if len(layers) == 1:
            return layers[0]
        finish: Layer = partial(self.kernels.activate, activation=activation) if activation else lambda x: x
        return lambda x: finish(torch.cat([each(x) for each in layers], dim=1))

    def matrix(self, name: str, outputs: Dimension, inputs: Dimension) -> Tensor:
        """A layer's weight matrix as a plain tensor, dequantised if necessary."""
        return load_dequantized(self.weights, name, outputs, inputs)

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.weights.take(f"{name}.weight", width), eps)

    def offset_norm(self, name: str, width: int, eps: float) -> Norm:
        """A norm of which the checkpoint stores the gain minus 1."""
        return Norm(self.weights.take(f"{name}.weight", width, dtype=torch.float32).add_(1), eps)

    def layer_norm(self, name: str, width: int, eps: float, affine: bool = True) -> Layer:
        weight, bias = (self.weights.take(f"{name}.{part}", width) if affine else None for part in ("weight", "bias"))
        return partial(F.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)

    def unreduced_gated_mlp(
        self, name: str, width: int, inner: int, bias: bool = False, activation: Activation = SILU
    ) -> Linear:
        shard = self.tp_group.shard(inner)
        gate_up = self.linear(
            width, {f"{name}.gate_proj": shard, f"{name}.up_proj": shard}, bias, activation=activation
        )
        down = self._unreduced_linear(f"{name}.down_proj", shard, width, bias)
        return lambda x: down(gate_up(x))

    def vocabulary(self, name: str, config: Config, width: int) -> tuple[Layer, Layer]:
        """Build the embedding and the output head. When they are tied, a checkpoint may hold either or both."""
        rows, head_name = self.tp_group.shard(config.vocab_size), "lm_head.weight"
        tied, has_head = config.tie_word_embeddings, self.weights.has(head_name)
        if (not tied or self.weights.has_layer("lm_head")) and self.weights.scheme("lm_head"):
            linear = self.linear(width, {"lm_head": rows})
            return self.embedding(self.weights.take(name, rows, width), rows), self._gathered(linear, rows)
        if tied and has_head and not self.weights.has(name):
            name, has_head = head_name, False
        table = self.weights.take(name, rows, width)
        matrix = self.weights.take(head_name, rows, width) if has_head or not tied else table
        if tied and has_head and torch.equal(matrix, table):
            self.weights.taken_bytes -= matrix.nbytes
            matrix = table
        return self.embedding(table, rows), self.head(matrix, rows)

    def embedding(self, table: Tensor, rows: Shard) -> Layer:
        all_reduce = self.tp_group.all_reduce

        def embed(tokens: Tensor) -> Tensor:
            wanted = tokens - rows.local.start
            nearest = wanted.clamp(0, len(table) - 1)
            return all_reduce(table.index_select(0, nearest).masked_fill_((nearest != wanted)[:, None], 0))

        return partial(table.index_select, 0) if self.tp_group.size == 1 else embed

    def head(self, matrix: Tensor, rows: Shard) -> Layer:
        return self._gathered(self.kernels.linear(matrix), rows)

    def _gathered(self, linear: Layer, rows: Shard) -> Layer:
        group = self.tp_group
        return linear if group.size == 1 else lambda x: group.gather_logits(linear(x), rows.total)

    def rotary(
        self,
        config: Config,
        rotary_dim: int,
        interleaved: bool = False,
        partial: bool = False,
        layer_type: str | None = None,
    ) -> Rotary:
        """Give the `layer_type` if the config has RoPE parameters for each."""
        rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        if layer_type and rope["rope_type"] == "proportional":  # Gemma 4's
            partial = True
        elif rope["rope_type"] not in _ROPE_TYPES:
            raise DisaggError(f"RoPE scaling {rope['rope_type']!r} is not supported, only {', '.join(_ROPE_TYPES)}")
        if rope.get("partial_rotary_factor", 1.0) != 1.0 and not partial:
            raise DisaggError("a partial_rotary_factor other than 1 is not supported in this family")
        if rope["rope_type"] == "default":
            frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2) / rotary_dim), 1.0
        else:
            frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
            frequencies = frequencies[frequencies > 0]  # `proportional` leaves its last pairs unrotated
        angles = torch.outer(torch.arange(self.max_positions, dtype=torch.float32), frequencies)
        return Rotary((torch.cat([angles.cos(), angles.sin()], dim=1) * gain).to(self.weights.device), interleaved)
