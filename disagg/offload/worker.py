"""One rank's share of the tiers for one storage, driven by commands that can cross a pipe."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import msgspec

from disagg.kvcache.storage import KVStorage
from disagg.offload.disk import BlockFiles
from disagg.offload.group_store import GroupStore
from disagg.offload.host_memory import HostBlocks
from disagg.offload.store import Store, open_client

Area = Literal["host", "disk", "store"]  # the host tier, or the blocks on their way to and from another tier

LANES = 5  # batches that may be on their way at once, for the disk and for the store


class OpenArea(msgspec.Struct, tag=True):
    """Answered by the bytes a second at which blocks are copied from the area to the pool."""

    area: Area
    slots: int
    url: str | None = None
    group_layers: list[tuple[int, ...]] = []  # if several cache groups share the storage, the layers of each


class Pin(msgspec.Struct, tag=True):
    """Makes so many of the host tier's first slots usable."""

    slots: int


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


class OpenFiles(msgspec.Struct, tag=True):
    """Answered as `BlockFiles.contents` is, by the first rank. The others answer with an empty list."""

    folder: str
    slots: int


class Write(msgspec.Struct, tag=True):
    area: Area
    places: list[int]  # in the area
    slots: list[int]  # in the files
    keys: list[bytes]


class Read(Write, tag=True):
    """Answered by whether each block is sound. It writes to the area alone, so a slow one can be abandoned."""


class Erase(msgspec.Struct, tag=True):
    slots: list[int]


OffloadCommand = OpenArea | Pin | Copy | Put | Get | Find | Forget | OpenFiles | Write | Read | Erase


class OffloadWorker:
    def __init__(self, storage: KVStorage) -> None:
        self._storage, self.areas = storage, dict[Area, HostBlocks]()
        self._threads, self._disk_threads = (ThreadPoolExecutor(LANES + 1, name) for name in ("kv-store", "kv-disk"))

    def handle(self, command: OffloadCommand) -> Future[Any]:
        match command:
            case OpenArea():
                return self._threads.submit(self._open, command)
            case Pin():
                return self._threads.submit(self.areas["host"].pin, command.slots)
            case Copy():
                return self.areas[command.area].copy(command.slots, command.blocks, command.to_pool)
            case Put() | Get():
                blocks = [self.areas["store"].bytes[slot] for slot in command.slots]
                return self._threads.submit(
                    self._store.put if isinstance(command, Put) else self._store.get, command.hashes, blocks
                )
            case Find():
                return self._threads.submit(self._store.find, command.hashes)
            case Forget():
                return self._threads.submit(self._store.forget, command.hashes)
            case OpenFiles():
                return self._disk_threads.submit(self._open_files, command)
            case Write():
                move = self._files.read if isinstance(command, Read) else self._files.write
                memory = self.areas[command.area].bytes
                return self._disk_threads.submit(move, command.slots, command.keys, memory, command.places)
            case Erase():
                return self._disk_threads.submit(self._files.erase, command.slots)

    def _open(self, command: OpenArea) -> float:
        if command.url:
            client, layout = open_client(command.url), self._storage.layout
            self._store = (
                GroupStore(client, layout, command.group_layers) if command.group_layers else Store(client, layout)
            )
        rate = (area := HostBlocks(self._storage, command.slots)).prove()
        if command.area != "host":
            area.pin(command.slots)
        self.areas[command.area] = area
        return rate

    def _open_files(self, command: OpenFiles) -> list[tuple[int, bytes]]:
        layout = self._storage.layout
        self._files = BlockFiles(command.folder, layout, command.slots)
        return [] if layout.shard[0] else self._files.contents()
