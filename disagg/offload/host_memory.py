"""Whole blocks in the host's memory, and copies between them and the pool."""

import mmap
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from disagg.engine.startup.meters import host_room
from disagg.kernels.interface import Ints
from disagg.kvcache.storage import KVStorage
from disagg.transfer import cuda
from disagg.transfer.interface import TransferError, run_starts

PIN_BYTES = 128 * 2**20  # at a time, since the driver may hold up a step's launch while it pins
_PROOF_BYTES = 64 * 2**20
_LEFT_FREE_BYTES = 2 * 2**30


class HostBlocks:
    """If the pool is on a GPU, these blocks are pinned and the copy engines move them, so no step has to wait."""

    def __init__(self, storage: KVStorage, count: int) -> None:
        """The memory is only reserved. Call `pin` before any slot is used."""
        self._pool = storage.rows.view(-1, storage.layout.block_rows * storage.rows.shape[1])
        self.storage = KVStorage(storage.layout, count, torch.device("cpu"), is_shared=not self._pool.is_cuda)
        self._slots = self.storage.rows.view(-1, self._pool.shape[1])[:count]
        self.bytes = self._slots.numpy().view(np.uint8)  # [slot, byte]
        self._pinned_bytes = 0
        # Each direction has its own queue, so that a request never waits behind blocks on their way out.
        self._threads = [ThreadPoolExecutor(1, name) for name in ("kv-out", "kv-in")]
        self._streams = [torch.cuda.Stream(self._pool.device) for _ in self._threads] if self._pool.is_cuda else []

    def pin(self, count: int) -> None:
        """Make so many of the first slots usable."""
        memory = self._slots.view(torch.uint8).view(-1)
        while self._streams and self._pinned_bytes < count * self.bytes.shape[1]:
            # Workers that start together may each have counted on the same free memory.
            if host_room() < _LEFT_FREE_BYTES:
                raise TransferError("the machine has too little free memory to pin any more")
            part = memory[self._pinned_bytes : self._pinned_bytes + PIN_BYTES]
            part[:: mmap.PAGESIZE].zero_()  # the driver would map the pages too, but under its lock
            weakref.finalize(self, cuda.pin(part, self._pool.device)).atexit = False
            self._pinned_bytes += len(part)

    def copy(self, slots: list[int], blocks: list[int], to_pool: bool) -> Future[None]:
        return self._threads[to_pool].submit(self._copy, slots, blocks, to_pool)

    def prove(self) -> float:
        """Test a round trip while the pool is empty, and return the bytes a second that come back to it."""
        places = list(range(min(max(_PROOF_BYTES // self.bytes.shape[1], 1), len(self._slots), len(self._pool) - 2)))
        self.pin(len(places))
        self.bytes[places, :4] = marks = np.random.default_rng().integers(1, 256, (len(places), 4), np.uint8)
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            self._copy(places, places, to_pool=True)
            seconds.append(time.perf_counter() - began)
        self.bytes[places, :4] = 0
        self._copy(places, places, to_pool=False)
        if (self.bytes[places, :4] != marks).any():
            raise TransferError("a test copy gave the wrong bytes")
        return len(places) * self.bytes.shape[1] / min(seconds)

    def _copy(self, slots: list[int], blocks: list[int], to_pool: bool) -> None:
        starts = run_starts(places := np.array(slots), in_pool := np.array(blocks))
        assert places.max() < len(self._slots) and in_pool.max() < len(self._pool), "the driver would not notice"
        firsts, counts = (places[starts], in_pool[starts]), np.diff(starts, append=len(slots))
        if not self._streams:
            for slot, block, count in zip(*firsts, counts, strict=True):
                ends = self._slots[slot : slot + count], self._pool[block : block + count]
                ends[to_pool].copy_(ends[not to_pool])
            return
        size, stream = self.bytes.shape[1], self._streams[to_pool]
        on_host, on_device, sizes = cut_at_multiples(firsts[0] * size, firsts[1] * size, counts * size, PIN_BYTES)
        addresses = self._slots.data_ptr() + on_host, self._pool.data_ptr() + on_device
        cuda.bind(self._pool.device)
        try:
            cuda.copy_many(addresses[to_pool], addresses[not to_pool], sizes, stream)
        finally:
            stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


def cut_at_multiples(on_host: Ints, on_device: Ints, sizes: Ints, unit: int) -> tuple[Ints, Ints, Ints]:
    """Cut copies where their offset on the host passes a multiple of `unit`: none may span two pinned ranges."""
    first, ends = on_host // unit, on_host + sizes
    counts = (ends - 1) // unit - first + 1
    copy = np.repeat(np.arange(len(sizes)), counts)
    part = first[copy] + np.arange(len(copy)) - (np.cumsum(counts) - counts)[copy]
    starts = np.maximum(on_host[copy], part * unit)
    return starts, on_device[copy] + starts - on_host[copy], np.minimum(ends[copy], (part + 1) * unit) - starts
