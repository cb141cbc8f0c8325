"""The gated delta rule's shapes and lists of work, which the twin and the Triton kernels share.

For each value head, after a short convolution over the inputs:

    S = exp(g) S;   u = beta (v - S^T k);   S += k u^T;   output = S^T q
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.kernels.upload import InputBuffer
from disagg.protocol.layout import KVLayout

TILE = 64  # tokens of a prompt that are solved together
UNIT_EPS = 1e-6  # in scaling queries and keys to length 1

_Rows = NDArray[np.integer[Any]]


@dataclass(frozen=True, slots=True)
class StateShape:
    """A row is one key head's: its value heads' float32 matrices, and then the convolution's last inputs."""

    layout: KVLayout
    group: int  # value heads for each key head
    key_width: int
    value_width: int

    @property
    def heads(self) -> int:
        return len(self.layout.own_heads)

    @property
    def widths(self) -> list[int]:
        """Of a key head's query, key and values."""
        return [self.key_width, self.key_width, self.group * self.value_width]

    @property
    def channels(self) -> int:
        return self.heads * sum(self.widths)

    def views(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """`[slot, head, value head, key width, value width]`, and `[slot, head, earlier token, channel]`."""
        layout, dtype = self.layout, getattr(torch, self.layout.dtype)
        matrices = cache[..., : 4 * layout.head_dim].view(torch.float32)
        history = cache[..., 4 * layout.head_dim :].view(dtype)[..., : layout.history_width]
        return matrices.unflatten(2, (self.group, self.key_width, -1)), history.unflatten(2, (-1, sum(self.widths)))


class DeltaRule(NamedTuple):
    """One layer's."""

    shape: StateShape
    taps: Tensor  # [channel, tap], the oldest first
    rates: Tensor  # float32 [value head]: g = rate * softplus(a + bias)
    biases: Tensor


class RecurrentSpans(NamedTuple):
    """Spans, cut into tiles. A span's state is written as it is after `kept` tokens: those after them are drafts."""

    tile: int  # tokens
    spans: Tensor  # [span, (first token, tokens, kept, slot to read or -1, slot to write)]
    tiles: Tensor  # [tile, (span, tokens before it)]
    counts: Tensor  # of those two lists
    about: tuple[int, int]  # the same on the host. For a graph they are guesses, and only size the launch


class StatePlan(NamedTuple):
    """Drafts leave the state as it was, and their inputs in a log. The next step starts with those that held."""

    short: RecurrentSpans | None  # streams, with their drafts
    long: RecurrentSpans | None
    accepted: RecurrentSpans | None  # rows of the log
    logs: Tensor  # [layer, token, channels and gates]
    logging: bool


class StatePlanner:
    def __init__(
        self,
        shape: StateShape,
        max_seqs: int,
        max_tokens: int,
        max_verify_tokens: int,
        max_rows: int,
        device: torch.device,
    ) -> None:
        self._run_tile, self._drafts = 1 << (max_verify_tokens - 1).bit_length(), max_verify_tokens > 1
        lists = {"spans": (max_seqs, 5), "tiles": (max_seqs + max_tokens // TILE, 2), "counts": (2,)}
        names = ("short", "long", "accepted")
        self._buffer = InputBuffer(device, **{name + part: size for name in names for part, size in lists.items()})
        size = shape.layout.layers, max_rows * self._drafts, shape.channels + 2 * shape.heads * shape.group
        self._logs = torch.zeros(size, dtype=getattr(torch, shape.layout.dtype), device=device)

    def plan(self, spans: _Rows, short: int, accepted: _Rows, graph_tokens: int | None = None) -> StatePlan:
        """Both are rows of `RecurrentSpans.spans`. The first `short` spans are streams."""
        is_verify_step, streams = bool((spans[:short, 1] > 1).any()), graph_tokens and (graph_tokens, graph_tokens)
        prompts = graph_tokens and short < len(spans) and (1, -(-graph_tokens // TILE))
        plan = StatePlan(
            self._work("short", spans[:short], self._run_tile if is_verify_step else 1, streams or None),
            self._work("long", spans[short:], TILE, prompts or None),
            self._work("accepted", accepted, self._run_tile, (self._drafts and streams) or None),
            self._logs,
            is_verify_step,
        )
        self._buffer.flush()
        return plan

    def _work(self, name: str, spans: _Rows, tile: int, for_graph: tuple[int, int] | None) -> RecurrentSpans | None:
        if not (len(spans) or for_graph):
            return None
        host, per_span = self._buffer.host, -(-spans[:, 1] // tile)
        owners = np.repeat(np.arange(len(spans)), per_span)
        before = (np.arange(len(owners)) - np.repeat(np.cumsum(per_span) - per_span, per_span)) * tile
        host[f"{name}spans"][: len(spans)], host[f"{name}tiles"][: len(owners)].T[:] = spans, (owners, before)
        host[f"{name}counts"][:] = counts = len(spans), len(owners)
        lists = (self._buffer.device[name + part] for part in ("spans", "tiles", "counts"))
        return RecurrentSpans(tile, next(lists), next(lists), next(lists), for_graph or counts)
