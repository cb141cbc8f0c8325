"""Everywhere outside the pool that may lengthen a prefix hit. Plain Python, with no tensors, I/O or clock."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from disagg.kvcache.sequence import SequenceKV
from disagg.worker.gauges import LinkRate

Load = Callable[[SequenceKV, Callable[[], None]], bool]


class Below(Protocol):
    @property
    def rates(self) -> dict[str, float]: ...

    def load(self, name: str, kv: SequenceKV, done: Callable[[], None]) -> bool: ...

    def forget(self, keys: list[bytes]) -> None: ...


class PrefixSources:
    """Each goes on from where the one before it ended. A peer comes before the disk, since a router chose it."""

    def __init__(self, below: Below) -> None:
        self._below, self.forget = below, below.forget
        self.set_peers(lambda kv, done: False, LinkRate())

    def set_peers(self, fetch: Load, rate: LinkRate) -> None:
        host, disk, store = (partial(self._below.load, name) for name in ("host", "disk", "store"))
        self._loads: list[Load] = [host, fetch, disk, store]
        self._peer_rate = rate

    def rates(self, now: float) -> dict[str, float]:
        return self._below.rates | {"peer": self._peer_rate.bytes_a_second(now)}

    def load(self, kv: SequenceKV, done: Callable[[], None], first: int = 0) -> bool:
        def carry_on(index: int) -> None:
            if not self.load(kv, done, index):
                done()

        return any(load(kv, partial(carry_on, index)) for index, load in enumerate(self._loads[first:], first + 1))
