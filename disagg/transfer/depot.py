"""One rank's part of the tiers below the pool, driven by orders that can cross a pipe."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import msgspec

from disagg.kvcache.storage import KVStorage
from disagg.transfer.host import HostBlocks
from disagg.transfer.store import Store

Area = Literal["host", "store"]  # the host tier, or the blocks on their way to and from the store

STORE_LANES = 4  # batches that may be on their way at once


class OpenArea(msgspec.Struct, tag=True):
    """Answered by the bytes a second at which it comes back to the pool."""

    area: Area
    slots: int
    url: str | None = None


class Copy(msgspec.Struct, tag=True):
    area: Area
    slots: list[int]
    blocks: list[int]
    to_pool: bool


class Put(msgspec.Struct, tag=True):
    slots: list[int]
    hashes: list[bytes]


class Get(msgspec.Struct, tag=True):
    """Answered as `Store.get` is. It writes to the slots alone, so nobody need wait for a slow one."""

    slots: list[int]
    hashes: list[bytes]


class Forget(msgspec.Struct, tag=True):
    hashes: list[bytes]


DepotOrder = OpenArea | Copy | Put | Get | Forget


class Depot:
    def __init__(self, storage: KVStorage) -> None:
        self._storage, self._areas = storage, dict[Area, HostBlocks]()
        self._threads = ThreadPoolExecutor(STORE_LANES + 1, "kv-store")

    def handle(self, order: DepotOrder) -> Future[Any]:
        match order:
            case OpenArea():
                return self._threads.submit(self._open, order)
            case Copy():
                return self._areas[order.area].copy(order.slots, order.blocks, order.to_pool)
            case Put() | Get():
                blocks = [self._areas["store"].bytes[slot] for slot in order.slots]
                return self._threads.submit(
                    self._store.put if isinstance(order, Put) else self._store.get, order.hashes, blocks
                )
            case Forget():
                return self._threads.submit(self._store.forget, order.hashes)

    def _open(self, order: OpenArea) -> float:
        if order.url:
            self._store = Store(order.url, self._storage.layout)
        rate = (area := HostBlocks(self._storage, order.slots)).prove()
        self._areas[order.area] = area
        return rate
