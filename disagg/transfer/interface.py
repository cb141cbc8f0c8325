"""What a transport is. It moves *rows* between two pools, and knows nothing of layers, heads or requests.

A pull is cut into *pieces*, each of which is one copy that succeeds or fails as a whole.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from disagg.kernels.interface import Ints, Kernels
from disagg.kvcache.storage import KVStorage

PIECE_BYTES = 8 * 2**20


class TransferError(Exception):
    pass


class Grants:
    """Which blocks may be read under which name. Only a transport in which the source takes part can enforce it."""

    def __init__(self) -> None:
        self._blocks: dict[str, set[int]] = {}

    def grant(self, name: str, blocks: Iterable[int]) -> None:
        self._blocks[name] = set(blocks)

    def revoke(self, name: str) -> None:
        self._blocks.pop(name, None)

    def cover(self, name: str, blocks: Ints) -> bool:
        return self._blocks.get(name, set()).issuperset(np.unique(blocks).tolist())


@dataclass(frozen=True)
class Site:
    """What a transport is given on one rank: the pool, and where to listen."""

    storage: KVStorage
    kernels: Kernels
    grants: Grants
    host: str
    port: int  # for a transport that listens; 0 lets the system pick


class Link(Protocol):
    """A connection to one peer's pool. The receiver pulls, so no other process ever writes to its pool."""

    least_bytes: int  # a smaller copy is not worth starting before the prefill has ended
    least_block_bytes: int  # nor is one that takes fewer bytes from each block

    def pull(self, grant: str, theirs: Ints, ours: Ints) -> list[Future[int]]:
        """Start copying rows, and return a future for each piece, which gives its size in bytes.

        A piece's rows may be written at any time until its future is done.
        """

    def close(self) -> None:
        """Cancel the pieces that have not begun, without waiting for the others."""


class Transport(Protocol):
    def export(self) -> bytes:
        """Make this pool readable, and give the address by which a peer connects."""

    def connect(self, host: str, address: bytes) -> Link:
        """Link to a peer. Like the constructor and `export`, it raises `TransferError` if the transport cannot work."""


TransportKind = Callable[[Site], Transport]


def piece_rows(row_bytes: int) -> int:
    return max(1, PIECE_BYTES // row_bytes)


def run_starts(*lists: Ints) -> Ints:
    """The index at which each run starts, where a run is a range that is contiguous in all of the lists."""
    return np.flatnonzero(np.append(True, (np.diff(lists) != 1).any(axis=0)))


def in_pieces(theirs: Ints, ours: Ints, size: int) -> list[tuple[Ints, Ints]]:
    return [(theirs[start : start + size], ours[start : start + size]) for start in range(0, len(ours), size)]
