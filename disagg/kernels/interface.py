"""The operations that models are written in. `twins` and `gpu` each provide all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.config.errors import DisaggError
from disagg.config.kv_formats import Format
from disagg.kernels.quantized import Matrix, QuantizedMatrix
from disagg.kernels.recurrence import DeltaRule, RecurrentSpans, StatePlan
from disagg.protocol.layout import KVLayout

Layer = Callable[[Tensor], Tensor]
Ints = NDArray[np.integer[Any]]


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """What planning needs to know of a model's attention."""

    layout: KVLayout
    query_heads: int  # of this shard
    windows: frozenset[int] = frozenset({0})  # among its layers; 0 is no window
    # A step whose spans are all this short is a token and its drafts for each, and not prompts.
    max_verify_tokens: int = 1
    causal: bool = True  # or else a run's tokens all see each other
    qk_nope_head_dim: int = 0  # MLA only: of the key that a head makes from the latent

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.query_heads // len(self.layout.own_heads)

    def is_verify_step(self, spans: "Spans") -> bool:
        return 1 < spans.max_query_len <= self.max_verify_tokens


@dataclass(frozen=True)
class Spans:
    """A step on the host: for each sequence, `count` tokens from position `start`, packed one after another."""

    request_indices: Ints
    starts: Ints
    counts: Ints
    block_tables: Ints  # [seat, block]: any pages of the tail, and then the blocks

    @cached_property
    def offsets(self) -> Ints:
        return self.counts.cumsum() - self.counts

    @cached_property
    def tokens(self) -> int:
        return sum(self.counts.tolist())

    @cached_property
    def max_query_len(self) -> int:
        return max(self.counts.tolist())

    @cached_property
    def token_coordinates(self) -> tuple[Ints, Ints]:
        """Each token's seat and position."""
        return self.request_indices.repeat(self.counts), np.arange(self.tokens) + (self.starts - self.offsets).repeat(
            self.counts
        )

    @cached_property
    def num_decodes(self) -> int:
        """The leading spans of one token. Later ones count as prompts."""
        longer = self.counts > 1
        return int(longer.argmax()) if longer.any() else len(longer)


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """A step on the device."""

    layout: KVLayout
    positions: Tensor  # [token]
    slot_mapping: Tensor  # [token]: block * block_size + offset, or -1 for a graph's padding
    block_tables: Tensor  # [seat, block]
    plan: Any  # from the same kernels' planner
    # To call after each layer's attention and its sum over the ranks, which shows that all have written their KV.
    on_attended: Callable[[], None] = lambda: None
    hidden_state_rows: Tensor | None = None  # [token]: for a drafter, the row of the hidden state that each is fed with
    states: StatePlan | None = None
    by_layer: Sequence["AttentionMetadata"] = ()  # if the layers are in several cache groups: that of each layer

    def of_layer(self, layer: int) -> "AttentionMetadata":
        return self.by_layer[layer] if self.by_layer else self


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Rotary(NamedTuple):
    table: Tensor  # float32 [position, width]: cosines, then sines. If it is narrow, later pairs stay as they are
    interleaved: bool = False  # pairs are neighbours, not half a width apart


@dataclass(frozen=True, slots=True)
class Routing:
    """How a token picks its experts."""

    top_k: int
    sigmoid: bool = False  # scores are sigmoids, not a softmax
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1  # a group scores the sum of its best one or two
    normalize: bool = False
    scale: float = 1.0


class SamplingTensors(NamedTuple):
    """The sampler's settings, one entry a row."""

    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # 0 is off
    top_p: Tensor
    min_p: Tensor
    keys: Tensor  # int32 [row, 2]: the noise's key


class Planner(Protocol):
    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None: ...

    def graph_tokens(self, spans: Spans) -> int | None:
        """The size of the smallest graph that could run this step, or None if none can."""

    def plan(self, spans: Spans, graph_tokens: int | None = None) -> Any:
        """Lay out a step's attention. For a graph the result is in fixed buffers, and has that graph's sizes."""


class Kernels(Protocol):
    def planner(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> Planner: ...

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Layer:
        """The product with an `[out, in]` matrix, which it keeps in whatever form it reads fastest."""

    def quantized_linear(self, weight: QuantizedMatrix, bias: Tensor | None = None) -> Layer:
        """The product with a quantised matrix, which stays packed."""

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""

    def gated_silu(self, x: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""

    def write_kv(
        self,
        qkv: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        rotary: Rotary | None = None,
        qk_norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        """From `[token, query heads + key heads + value heads, width]`: norm, rotate, cache, and return the queries."""

    def attend(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float, window: int = 0) -> Tensor:
        """Causal attention of `[token, head, width]` over the cache, which already holds these tokens."""

    def write_latent(
        self, q_rotary: Tensor, kv: Tensor, cache: Tensor, metadata: AttentionMetadata, rotary: Rotary, norm: Norm
    ) -> Tensor:
        """Cache MLA's normed latent and rotated key from `[token, width]`, and return `q_rotary` rotated."""

    def attend_latent(
        self, q: Tensor, q_rotary: Tensor, up: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        """MLA. `up` is `[head, key width + value width, latent]`, and turns a latent into a head's key and value."""

    def recur(
        self, x: Tensor, gates: Tensor, rule: DeltaRule, cache: Tensor, work: RecurrentSpans, out: Tensor
    ) -> None:
        """The gated delta rule, from `[token, queries + keys + values]` and `[token, b + a]`, into `out`'s rows."""

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        """The norm of each head of `[token, head, width]`, flattened, times SiLU of `gate`."""

    def route(self, x: Tensor, gate: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts, `[token, top_k]`. `bias` sways the choice but not the weights."""

    def experts(
        self, x: Tensor, gate_up: Matrix, down: Matrix, weights: Tensor, chosen: Tensor, base: Tensor
    ) -> Tensor:
        """`base` plus the weighted sum of each token's chosen experts."""

    def copy_rows(self, source: Tensor, target: Tensor, pairs: Tensor) -> None:
        """For each `(a, b)` of `pairs`, `target[b] = source[a]`."""

    def sample(self, logits: Tensor, knobs: SamplingTensors, out: Tensor) -> None:
        """Gumbel-max over what min-p, then top-k, then top-p leave. Ties at a cut are all kept."""


def kernels_for(device: torch.device, kv_format: Format = "plain") -> Kernels:
    if device.type != "cuda":
        from disagg.kernels import reference

        return in_format(reference, kv_format)
    try:
        from disagg.kernels.gpu import ops as gpu
    except ImportError as error:
        raise DisaggError(f"a GPU needs Triton, which did not load ({error}): install it or use --device cpu") from None
    if kv_format == "fp8" and torch.cuda.get_device_capability(device) < (8, 9):
        raise DisaggError("--kv-cache-dtype fp8 needs a GPU of compute capability 8.9 or later: give kvarn4 or auto")
    return in_format(gpu, kv_format)


def kernel_set(device: torch.device) -> tuple[str, str | None]:
    """The name of the kernels that a device gets, and a warning if it could have faster ones."""
    if device.type != "cuda":
        return "the reference kernels, in plain torch", None
    kernels_for(device)  # which says so if Triton does not load
    from disagg.kernels.gpu import hardware

    return hardware.kernel_set(device)


def in_format(kernels: Kernels, kv_format: Format) -> Kernels:
    """The kernels for a KV format. A quantised format is a module in `KV_FORMATS`, with the kernels it replaces."""
    if kv_format == "plain":
        return kernels
    package = cast(ModuleType, kernels)
    own = import_module(f"{package.KV_FORMATS}.{kv_format}")
    return cast(
        Kernels, SimpleNamespace(**{name: getattr(own, name, getattr(kernels, name)) for name in package.__all__})
    )
