"""The operations that models are written in. `reference` and `gpu` each implement all of them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.distributed.sharding import Shard
from disagg.kernels.activation import SILU, Activation
from disagg.kernels.quantized import Matrix, QuantizedMatrix
from disagg.kernels.recurrence import DeltaRule, RecurrentSpans, StatePlan
from disagg.protocol.layout import KVLayout

Layer = Callable[[Tensor], Tensor]
Linear = Callable[["Rows"], Tensor]
Ints = NDArray[np.integer[Any]]


@dataclass(frozen=True, slots=True)
class IndexShape:
    """An indexer, which picks the tokens that each query attends to.

    It scores *groups* of `pooled` neighbouring tokens. A query attends to its best groups, and to the tokens after the
    last whole group. A group's key is cached in the slot of its last token. The other slots keep their tokens' keys as
    they were projected, so a step, a prefix hit or a rejected draft may end anywhere in a group.

    In `fp8`, which is only for groups of one, a row has `[token, head_dim]` in e4m3, and ends with float32 scales.
    """

    layout: KVLayout
    budget: int  # the tokens in the groups that are picked
    pooled: int = 1


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """What an attention planner needs to know about a model."""

    layout: KVLayout
    query_heads: int  # on this rank
    windows: frozenset[int] = frozenset({0})  # the sliding windows that its layers use; 0 is full attention
    # The most tokens that a request has in a verify step: its last token, and the drafts that follow it.
    max_verify_tokens: int = 1
    causal: bool = True  # if False, a request's tokens in a verify step all see each other
    qk_nope_head_dim: int = 0  # MLA only: the size of the key that each head computes from the latent
    index: IndexShape | None = None

    @property
    def layouts(self) -> list[KVLayout]:
        return [self.layout, *([self.index.layout] if self.index else [])]

    @property
    def gqa_ratio(self) -> int:
        """The number of query heads that share one KV head."""
        return self.query_heads // len(self.layout.own_heads)

    def is_verify_step(self, spans: "Spans") -> bool:
        """Whether a step has drafts, and no span so long that it must be a prompt."""
        return 1 < spans.max_query_len <= self.max_verify_tokens


class SharedPrefix(NamedTuple):
    """A range of keys that several of a step's decodes have in common, so that one read can serve them all."""

    spans: Ints
    first_key: int
    end_key: int


@dataclass(frozen=True)
class Spans:
    """A step's tokens, on the host. Each request has a span of `count` tokens from position `start`.

    The spans follow each other in the step's tensors.
    """

    request_indices: Ints
    starts: Ints
    counts: Ints
    block_tables: Ints  # [request index, block]: any residual blocks of kvarn4, and then the others
    shared_prefixes: Sequence[SharedPrefix] = ()  # each comes after those that hold its decodes' earlier keys

    @cached_property
    def offsets(self) -> Ints:
        """The index of each span's first token in the step."""
        return self.counts.cumsum() - self.counts

    @cached_property
    def tokens(self) -> int:
        return sum(self.counts.tolist())

    @cached_property
    def max_query_len(self) -> int:
        return max(self.counts.tolist())

    @cached_property
    def token_coordinates(self) -> tuple[Ints, Ints]:
        """Each token's request index and position."""
        positions = np.arange(self.tokens) + (self.starts - self.offsets).repeat(self.counts)
        return self.request_indices.repeat(self.counts), positions

    @cached_property
    def num_decodes(self) -> int:
        """The number of one-token spans that the step starts with. All spans after them are treated as prefills."""
        longer = self.counts > 1
        return int(longer.argmax()) if longer.any() else len(longer)


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """What a step's attention layers need, on the device."""

    layout: KVLayout
    positions: Tensor  # [token]
    slot_mapping: Tensor  # [token]: block * block_size + offset, or one of the negative marks in `stripes`
    block_tables: Tensor  # [request index, block]
    plan: Any  # from the same kernels' planner
    # Called after each layer's attention and its all-reduce. By then, every rank has written that layer's KV.
    on_attended: Callable[[], None] = lambda: None
    # Calls a function with some tensors. A graph pauses there to call it at each replay, so its launches may vary.
    outside_graph: Callable[..., None] = lambda function, *tensors: function(*tensors)
    # [token]: for a drafter, which of the target model's hidden states is each token's input.
    hidden_state_rows: Tensor | None = None
    states: StatePlan | None = None
    index_caches: Sequence[Tensor] = ()  # of each layer that has an indexer, under the same slots and block tables
    by_layer: Sequence["AttentionMetadata"] = ()  # if the layers are in several cache groups: that of each layer

    def of_layer(self, layer: int) -> "AttentionMetadata":
        return self.by_layer[layer] if self.by_layer else self


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Normed:
    """The RMS norm of `x + residual`, which is put off so that the first linear layer to read it may compute it."""

    def __init__(self, kernels: "Kernels", x: Tensor, norm: Norm, residual: Tensor | None = None) -> None:
        self._kernels, self.x, self.norm, self.residual = kernels, x, norm, residual
        self._results: tuple[Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def is_pending(self) -> bool:
        return self._results is None

    @property
    def results(self) -> tuple[Tensor, Tensor]:
        """The normed rows and the new residual, as `Kernels.rms_norm` gives them."""
        if self._results is None:
            self._results = self._kernels.rms_norm(self.x, self.norm, self.residual)
        return self._results

    def make_results(self) -> tuple[Tensor, Tensor]:
        """Allocate the results, for a kernel that computes them on the side."""
        normed = self.x.new_empty(self.x.shape)
        self._results = normed, self.x if self.residual is None else torch.empty_like(normed)
        return self._results


Rows = Tensor | Normed


def as_tensor(x: Rows) -> Tensor:
    return x.results[0] if isinstance(x, Normed) else x


class Rotary(NamedTuple):
    table: Tensor  # float32 [position, rotary dim]: cosines, then sines. Pairs beyond the table's end are not rotated.
    interleaved: bool = False  # a pair is two neighbouring channels, and not two that are half a head apart


class IndexRule(NamedTuple):
    """How one layer's indexer prepares its queries and keys."""

    shape: IndexShape
    rotary: Rotary  # for the first channels, as many as the table has. A group has the position of its first token
    key_norm: Norm  # of the mean of a group's keys
    key_bias: Tensor | None = None  # with it, the key's norm is a layer norm
    query_norm: Norm | None = None


@dataclass(frozen=True, slots=True)
class Routing:
    """How a token's experts are chosen."""

    top_k: int
    sigmoid: bool = False  # scores are sigmoids, not a softmax
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1  # a group of experts is scored by the sum of its best one or two
    normalize: bool = False
    scale: float = 1.0
    biases_logits: bool = False  # the bias is added to the logits, and so affects the weights too


class SamplingTensors(NamedTuple):
    """The sampling parameters, with one entry for each row of logits."""

    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # 0 is off
    top_p: Tensor
    min_p: Tensor
    keys: Tensor  # int32 [row, 2]: the key of the row's random numbers


class Planner(Protocol):
    reads_block_tables: bool  # if not, one plan serves every cache group that has this shape

    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None: ...

    def find_shared_prefixes(self, spans: Spans) -> Sequence[SharedPrefix]:
        """The prefixes that are worth reading only once. A step that is planned with any runs the prefill kernel."""

    def plan(self, spans: Spans, graph_tokens: int | None = None) -> Any:
        """Prepare a step's attention. For a graph, the result lies in fixed buffers and has that graph's sizes.

        A graph that was captured with prefills can replay any step.
        """


class Kernels(Protocol):
    def planner(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> Planner: ...

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> Linear:
        """Make a linear layer from an `[out, in]` matrix, which it stores in whatever form it reads fastest.

        With an `activation`, the layer ends with `activate`.
        """

    def quantized_linear(
        self, weight: QuantizedMatrix, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Linear:
        """Make a linear layer from a quantised matrix, which stays quantised in memory."""

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the RMS norm of `x + residual`, and that sum."""

    def activate(self, x: Tensor, activation: Activation = SILU) -> Tensor:
        """The gated activation of rows whose first half is the gate, and whose second is the up projection."""

    def write_kv(
        self,
        qkv: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        rotary: Rotary | None = None,
        head_norms: tuple[Norm, ...] | None = None,
    ) -> Tensor:
        """Norm and rotate `[token, query heads + key heads + value heads, head_dim]`, cache K and V, and return Q.

        The norms are for the queries and the keys, and if there is a third, for the values.
        """

    def rotate_queries(self, q: Tensor, metadata: AttentionMetadata, rotary: Rotary, norm: Norm) -> Tensor:
        """Norm and rotate the queries of a layer that has no keys or values of its own."""

    def attend(
        self,
        q: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> Tensor:
        """Causal attention of `[token, head, head_dim]` over the cache, which already holds these tokens.

        `sinks` has a float32 score for each head, which joins its softmax as a key whose value is 0. With a
        `soft_cap`, each score `x` becomes `soft_cap * tanh(x / soft_cap)`.
        """

    def write_latent(
        self,
        q_rotary: Tensor,
        kv: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        rotary: Rotary | None,
        norm: Norm,
    ) -> Tensor:
        """Cache MLA's normed latent and rotated key from `[token, head_dim]`, and return `q_rotary` rotated."""

    def prepare_up(self, up: Tensor) -> Tensor:
        """Turn MLA's up-projection into the one for the latents as they are cached. It may overwrite `up`."""

    def project_heads(self, x: Tensor, weights: Tensor, out: Tensor, appended: Tensor | None = None) -> Tensor:
        """Multiply `[token, head, input]` by `[head, input, output]`, into `out`, which it returns.

        Each head's result is followed by its part of `appended`. That and `out` are contiguous.
        """

    def attend_latent(
        self, q: Tensor, q_rotary: Tensor, up: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        """MLA attention.

        `up` is `[head, key dim + value dim, latent dim]`, and expands a latent into keys and values.
        """

    def attend_partial(
        self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Attend with `[token, rank, head, head_dim]` over this rank's own blocks. MLA's queries are absorbed already.

        Return `[token, every rank's heads, value dim]`, and log2 of each softmax's denominator. Both may hold anything
        for a token that comes before this rank's first block.
        """

    def group_partials(self, partials: Tensor, lse: Tensor, grouped: Tensor, grouped_lse: Tensor) -> None:
        """Copy the results of `attend_partial` into `[rank, token, head]` order, in which they are sent."""

    def merge_partials(self, partials: Tensor, lse: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Merge `[rank, token, head, value dim]`, the results that each rank has for this one's heads."""

    def write_index(self, q: Tensor, k: Tensor, cache: Tensor, metadata: AttentionMetadata, rule: IndexRule) -> Tensor:
        """Cache an indexer's `[token, head_dim]` keys, and return its `[token, head, head_dim]` queries prepared."""

    def pick_keys(
        self, q: Tensor, weights: Tensor | None, cache: Tensor, metadata: AttentionMetadata, shape: IndexShape
    ) -> None:
        """Pick each query's tokens. They are kept in the step's plan, for this layer and those that follow it.

        A group's score is the sum over the heads of `weight * relu(query . key)`. Of equal scores, the earlier wins.
        """

    def attend_picked(self, q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float) -> Tensor:
        """As `attend`, over the tokens that were last picked."""

    def attend_picked_latent(
        self, q: Tensor, q_rotary: Tensor, up: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        """As `attend_latent`, over the tokens that were last picked."""

    def look_back(
        self, x: Tensor, ring: Tensor, positions: Tensor, batch: RecurrentSpans, distance: int, out: Tensor
    ) -> None:
        """Set `out[token, i]` to the `[head, channel]` that `x` had `(i + 1) * distance` positions earlier, or to 0.

        `ring` is `[state, head, position modulo its length, channel]`, and is updated with the spans' tokens.
        """

    def look_up(self, table: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Gather rows of a table, which may be FP8 and in pinned host memory. A row that is not in it is 0."""

    def add_to_streams(self, streams: Tensor, x: Tensor | None, gates: Tensor | None, norm: Norm) -> Tensor:
        """Add `2 * sigmoid(gate / streams) * x` to each of `[token, stream, width]` in place, and return them normed.

        Each stream is normed alone, and has gains of its own.
        """

    def mix_streams(self, streams: Tensor, gates: Tensor) -> Tensor:
        """The mean over the streams of `sigmoid(gates) * streams`."""

    def recur(
        self, x: Tensor, gates: Tensor, rule: DeltaRule, cache: Tensor, batch: RecurrentSpans, out: Tensor
    ) -> None:
        """Run the gated delta rule on `[token, queries + keys + values]` and `[token, b + a]`, into `out`'s rows."""

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm, sigmoid: bool = False) -> Tensor:
        """Norm each head of `[token, head, head_dim]`, flatten them, and multiply by the SiLU or sigmoid of `gate`."""

    def side_stream(self, x: Rows) -> AbstractContextManager[Callable[[], None]]:
        """Let the kernels that the block launches on `x` run beside later ones, if that is quicker.

        It gives a function, which must be called before their results are read and before `x` is dropped.
        """

    def route(
        self,
        x: Rows,
        gate: Tensor,
        bias: Tensor | None,
        routing: Routing,
        slot_mapping: Tensor | None = None,
        gains: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Choose each token's experts, and return their weights and ids as `[token, top_k]`.

        `bias` affects which experts are chosen, but not their weights. A graph's padding, which `slot_mapping` marks,
        gets the id -1, so that no expert is read for its sake. `gains` has a last factor for each expert's weight.
        """

    def experts(
        self,
        x: Rows,
        gate_up: Matrix,
        down: Matrix,
        topk_weights: Tensor,
        topk_ids: Tensor,
        base: Tensor | None = None,
        base_gate: Tensor | None = None,
        activation: Activation = SILU,
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
        held: Shard | None = None,
        wait_for_base: Callable[[], None] = ...,
    ) -> Tensor:
        """The weighted sum of each token's chosen experts, plus `base` times the sigmoid of `base_gate`.

        `biases` has `[expert, out]` for each of the two matrices. If the matrices have only the experts that are
        `held`, the others add nothing. `wait_for_base` is called before `base` or its gate is read.
        """

    def copy_rows(self, source: Tensor, destination: Tensor, pairs: Tensor) -> None:
        """Set `destination[b] = source[a]` for each `(a, b)` in `pairs`."""

    def sample(self, logits: Tensor, params: SamplingTensors, out: Tensor) -> None:
        """Sample by Gumbel-max from what is left after min-p, top-k and top-p. Tokens that tie at a cut are kept."""
