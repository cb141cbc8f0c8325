"""Which rank pulls which heads from which rank, between workers of any two tensor-parallel sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from disagg.kernels.interface import Ints
from disagg.protocol.layout import KVLayout


@dataclass(frozen=True, slots=True)
class Route:
    source: KVLayout
    destination: KVLayout
    heads: range

    @property
    def source_rank(self) -> int:
        return self.source.shard[0]

    def rows(self, theirs: Sequence[int], ours: Sequence[int], layers: range) -> tuple[Ints, Ints]:
        return self._rows(self.source, theirs, layers), self._rows(self.destination, ours, layers)

    def _rows(self, layout: KVLayout, blocks: Sequence[int], layers: range) -> Ints:
        own = layout.own_heads
        within = np.add.outer(np.array(layers) * len(own), np.array(self.heads) - own.start)
        return np.add.outer(np.array(blocks, np.int64) * layout.block_rows, within).ravel()


def first_holder(layout: KVLayout) -> int:
    """The first of the ranks that hold the same heads as this one. For MLA that is always rank 0."""
    rank, ranks = layout.shard
    return rank - rank % max(ranks // layout.heads, 1)


def routes_from_peer(ours: KVLayout, theirs: Sequence[KVLayout]) -> list[Route]:
    """This rank's routes from the peer's ranks. If several of our ranks hold a head, only the first pulls it."""
    if first_holder(ours) != ours.shard[0]:
        return []
    sources = [layout for layout in theirs if first_holder(layout) == layout.shard[0]]
    routes = [Route(source, ours, _overlap(source.own_heads, ours.own_heads)) for source in sources]
    return [route for route in routes if route.heads]


def routes_from_siblings(ours: KVLayout) -> list[Route]:
    """This rank's route from the first rank of its own worker that holds the same heads, unless it is that rank."""
    first = first_holder(ours)
    return [] if first == ours.shard[0] else [Route(replace(ours, shard=(first, ours.shard[1])), ours, ours.own_heads)]


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
