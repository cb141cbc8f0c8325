"""What a transport is. It moves *rows* between two pools, and knows nothing of layers, heads or requests."""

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
    """Which blocks may be read under which name. Only a transport that passes through the source can enforce it."""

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
    """One rank's end of every transport."""

    storage: KVStorage
    kernels: Kernels
    grants: Grants
    host: str
    port: int  # for a transport that listens; 0 lets the system pick


class Link(Protocol):
    """The receiver pulls, so only it ever writes to its pool."""

    least_bytes: int  # a copy that is smaller is not worth starting before the prefill has ended

    def pull(self, grant: str, theirs: Ints, ours: Ints) -> list[Future[int]]:
        """A future for each piece, which gives its bytes. Its rows may be written until it is done."""

    def close(self) -> None:
        """Does not wait. Pieces that have not begun are cancelled."""


class Transport(Protocol):
    def export(self) -> bytes:
        """Make this pool readable, and give the address by which a peer connects."""

    def connect(self, host: str, address: bytes) -> Link:
        """Like the constructor and `export`, it raises `TransferError` with the reason if it cannot work."""


TransportKind = Callable[[Site], Transport]


def piece_rows(row_bytes: int) -> int:
    return max(1, PIECE_BYTES // row_bytes)


def run_starts(*lists: Ints) -> Ints:
    """The indices at which a stretch begins that is contiguous in every one of the lists."""
    return np.flatnonzero(np.append(True, (np.diff(lists) != 1).any(axis=0)))


def in_pieces(theirs: Ints, ours: Ints, size: int) -> list[tuple[Ints, Ints]]:
    return [(theirs[start : start + size], ours[start : start + size]) for start in range(0, len(ours), size)]
