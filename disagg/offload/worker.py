"""One rank's share of the tiers for one storage, driven by commands that can cross a pipe."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import msgspec

from disagg.kvcache.storage import KVStorage
from disagg.offload.group_store import GroupStore
from disagg.offload.host_memory import HostBlocks
from disagg.offload.store import Store, open_client

Area = Literal["host", "store"]  # the host tier, or the blocks on their way to and from the store

STORE_LANES = 4  # batches that may be on their way at once


class OpenArea(msgspec.Struct, tag=True):
    """Answered by the bytes a second at which blocks are copied from the area to the pool."""

    area: Area
    slots: int
    url: str | None = None
    group_layers: list[tuple[int, ...]] = []  # if several cache groups share the storage, the layers of each


class Copy(msgspec.Struct, tag=True):
    area: Area
    slots: list[int]
    blocks: list[int]
    to_pool: bool


class Put(msgspec.Struct, tag=True):
    slots: list[int]
    hashes: list[bytes]


class Get(msgspec.Struct, tag=True):
    """Answered as `Store.get` is. It writes to the slots alone, so a slow one can be abandoned."""

    slots: list[int]
    hashes: list[bytes]


class Find(msgspec.Struct, tag=True):
    """Answered by whether the store has each one."""

    hashes: list[bytes]


class Forget(msgspec.Struct, tag=True):
    hashes: list[bytes]


OffloadCommand = OpenArea | Copy | Put | Get | Find | Forget


class OffloadWorker:
    def __init__(self, storage: KVStorage) -> None:
        self._storage, self._areas = storage, dict[Area, HostBlocks]()
        self._threads = ThreadPoolExecutor(STORE_LANES + 1, "kv-store")

    def handle(self, command: OffloadCommand) -> Future[Any]:
        match command:
            case OpenArea():
                return self._threads.submit(self._open, command)
            case Copy():
                return self._areas[command.area].copy(command.slots, command.blocks, command.to_pool)
            case Put() | Get():
                blocks = [self._areas["store"].bytes[slot] for slot in command.slots]
                return self._threads.submit(
                    self._store.put if isinstance(command, Put) else self._store.get, command.hashes, blocks
                )
            case Find():
                return self._threads.submit(self._store.find, command.hashes)
            case Forget():
                return self._threads.submit(self._store.forget, command.hashes)

    def _open(self, command: OpenArea) -> float:
        if command.url:
            client, layout = open_client(command.url), self._storage.layout
            self._store = (
                GroupStore(client, layout, command.group_layers) if command.group_layers else Store(client, layout)
            )
        rate = (area := HostBlocks(self._storage, command.slots)).prove()
        self._areas[command.area] = area
        return rate
