"""The two ends of a measured copy. Each runs in a process of its own, with a worker's own transports."""

import random
import statistics
import time
from functools import cache

import msgspec
import torch
import xxhash

from disagg.config.errors import DisaggError
from disagg.kernels.selection import kernels_for
from disagg.kvcache.storage import KVStorage
from disagg.protocol.layout import KVLayout
from disagg.protocol.messages import Export
from disagg.transfer.agent import Connect, Disconnect, Grant, Open, Pull, TransferAgent, TransferCommand
from disagg.transfer.interface import TransferError

_LOOPBACK = "127.0.0.1"
_POOL_BYTES = {"cpu": 128 * 2**20, "cuda": 512 * 2**20}  # larger than any cache
_MOST_BLOCKS = 2**16
_COPIES = 5

_agents: list[TransferAgent] = []  # a peer reads through one for as long as this process lives


def wake() -> None:
    """Do nothing. Submitting it makes the second process import torch while the first one does."""


def offer(transport: str, layout: KVLayout, device: torch.device) -> tuple[bytes, list[int]]:
    """Fill the pool with random bytes, and return its export and each block's digest."""
    storage = _storage(layout, device)
    storage.rows.random_()
    agent, export = _open(transport, storage, readable=True)
    _run(agent, Grant("all", list(range(storage.num_blocks))))
    return export, _digests(storage)


def pull(transport: str, layout: KVLayout, device: torch.device, export: bytes, digests: list[int]) -> float:
    """Pull all of the peer's blocks, and return the bytes a second. They are scattered, as in a pool that is in use."""
    storage = _storage(layout, device)
    storage.rows.zero_()
    agent, _ = _open(transport, storage, readable=False)
    _run(agent, Connect("peer", _LOOPBACK, [msgspec.msgpack.decode(export, type=Export)]))
    theirs, ours = (random.sample(range(storage.num_blocks), storage.num_blocks) for _ in range(2))
    seconds = []
    for _ in range(1 + _COPIES):  # the first also maps pages and compiles
        began = time.perf_counter()
        _run(agent, Pull("peer", "all", theirs, ours, (0, layout.layers)))
        seconds.append(time.perf_counter() - began)
    _run(agent, Disconnect("peer"))
    received = _digests(storage)
    if [received[block] for block in ours] != [digests[block] for block in theirs]:
        raise TransferError("the bytes that arrived are not those that were sent")
    return storage.num_blocks * layout.block_bytes / statistics.median(seconds[1:])


@cache
def _storage(layout: KVLayout, device: torch.device) -> KVStorage:
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return KVStorage(layout, min(max(_POOL_BYTES[device.type] // layout.block_bytes, 1), _MOST_BLOCKS), device)


def _open(transport: str, storage: KVStorage, readable: bool) -> tuple[TransferAgent, bytes]:
    if storage.rows.is_cuda:
        torch.cuda.synchronize()  # transports copy on streams of their own
    _agents.append(agent := TransferAgent(storage, kernels_for(storage.rows.device)))
    try:
        return agent, _run(agent, Open(transport, _LOOPBACK, 0, readable))
    except DisaggError as error:  # the transport's own reason, without the advice that is meant for a worker
        raise TransferError(str(error.__context__ or error)) from None


def _run(agent: TransferAgent, command: TransferCommand) -> bytes:
    return agent.handle(command).result()


def _digests(storage: KVStorage) -> list[int]:
    blocks = storage.rows.cpu().numpy().reshape(len(storage.tensor), -1)[: storage.num_blocks]
    return [xxhash.xxh3_64_intdigest(block.data) for block in blocks]
