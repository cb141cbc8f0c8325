"""Divides a step's decode contexts evenly among the programs of the decode kernel. This runs on the host."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from disagg.kernels.interface import Ints
from disagg.kernels.upload import InputBuffer

_MAX_IMBALANCE = 1.04  # how much longer than an equal share the longest partition may be


@dataclass(frozen=True, slots=True)
class DecodeSchedule:
    """A step's decode contexts, laid end to end and cut into partitions of equal length, however ragged they are.

        contexts    |------------- a -------------|-- b --|-- c --|
        partitions  |---- 0 ----|---- 1 ----|---- 2 ----|--- 3 ---|

    One program takes one partition. A segment is the part of one context that lies in one partition. If a context has
    several segments, their partial results are merged, as in FlashDecoding. A token and its drafts count as one
    context, or as several if a tile cannot hold all their queries.
    """

    partitions: Tensor  # [partition + 1]: each partition's first segment
    segments: Tensor  # [segment, (token, request index, first key, end key, partial or -1)]
    merges: Tensor  # [1 + n, (token, first partial, partials)]. The first entry holds n


class Contexts(NamedTuple):
    """A step's decode contexts, with one entry for each."""

    tokens: Ints  # the first query token
    request_indices: Ints
    counts: Ints  # query tokens
    first_keys: Ints
    units: Ints  # the length, in tiles of keys
    earlier_partials: Ints  # the partial results that come from shared prefixes


def _partition_starts(ends: Ints, partitions: int) -> Ints:
    """Cut the contexts into equal partitions, or between contexts if that is nearly as even and so needs no merge."""
    even = np.arange(partitions + 1) * -(-ends[-1] // partitions)
    edges = np.append(0, ends)
    whole = edges[np.searchsorted(edges, np.linspace(0, ends[-1], partitions + 1))]
    return whole if np.diff(whole).max() <= _MAX_IMBALANCE * even[1] else even


class DecodeLists:
    """Fills in one `DecodeSchedule`, which lies in an input buffer under names that end with `suffix`."""

    def __init__(self, buffer: InputBuffer, suffix: object) -> None:
        names = [f"{name}{suffix}" for name in ("partitions", "segments", "merges")]
        self._host, self._device = [buffer.host[name] for name in names], [buffer.device[name] for name in names]
        self._made_from: list[object] = []
        self._last_segments: Ints = np.zeros(0, int)
        self.first_partials: Ints = np.zeros(1, int)  # each context's, and then the number of partials in use

    @staticmethod
    def shapes(suffix: object, partitions: int, tokens: int) -> dict[str, tuple[int, ...]]:
        shapes = {"partitions": (partitions + 1,), "segments": (partitions + tokens, 5), "merges": (1 + tokens, 3)}
        return {f"{name}{suffix}": shape for name, shape in shapes.items()}

    def plan(self, contexts: Contexts, end_keys: Ints, unit: int, partitions: int, queries: int) -> DecodeSchedule:
        """A segment has up to `queries` tokens, and so takes that many partials."""
        # In a verify step the device waits for this, so the lists are reused while the contexts grow only within their
        # last tiles, which is most of the time.
        made_from: list[object] = [unit, partitions, queries, *(each.tolist() for each in contexts)]
        if made_from != self._made_from:
            self._made_from = made_from
            self._divide(contexts, unit, partitions, queries)
        self._host[1][self._last_segments, 3] = end_keys
        return DecodeSchedule(self._device[0][: partitions + 1], *self._device[1:])

    def _divide(self, contexts: Contexts, unit: int, num_partitions: int, queries: int) -> None:
        """Fill in the lists as if each context were whole tiles of `unit` keys."""
        tokens, request_indices, counts, first_keys, units, earlier = contexts
        partitions, segments, merges = self._host
        partitions[:] = merges[:] = 0
        if not len(units):
            self._last_segments, self.first_partials = units, np.zeros(1, int)
            return
        ends = units.cumsum()
        partition_starts = _partition_starts(ends, num_partitions)
        cuts = np.union1d(ends, partition_starts[partition_starts < ends[-1]])
        owner = ends.searchsorted(cuts[:-1], side="right")
        origin, num_segments = (first_keys - (ends - units) * unit)[owner], np.bincount(owner)
        partitions[: len(partition_starts)] = cuts[:-1].searchsorted(partition_starts)
        self._last_segments = num_segments.cumsum() - 1
        num_partials = np.where(num_segments + earlier > 1, num_segments + earlier, 0)
        self.first_partials = firsts = np.append(0, num_partials.cumsum()) * queries
        # A context's last segment has its last partial.
        partials = firsts[1:][owner] - (self._last_segments[owner] + 1 - np.arange(len(owner))) * queries
        segments[: len(owner)].T[:] = (
            tokens[owner],
            request_indices[owner],
            origin + cuts[:-1] * unit,
            origin + cuts[1:] * unit,
            np.where(num_partials[owner] > 0, partials, -1),
        )
        merged, query = (np.arange(queries) < np.where(num_partials > 0, counts, 0)[:, None]).nonzero()
        merges[0, 0] = len(merged)
        merges[1 : 1 + len(merged)].T[:] = tokens[merged] + query, firsts[merged] + query, num_partials[merged]
