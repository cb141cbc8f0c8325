"""Between scattered blocks of a pool and a contiguous buffer on the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import torch
from torch import Tensor

from disagg.kvcache.storage import KVStorage
from disagg.protocol.layout import KVLayout

_PIECE_BYTES = 8 * 2**20
_DEVICE_SLOTS = 4


def piece_blocks(layout: KVLayout) -> int:
    """The most blocks that move at once."""
    return max(1, _PIECE_BYTES // layout.block_bytes)


def staging_bytes(layout: KVLayout) -> int:
    return _DEVICE_SLOTS * piece_blocks(layout) * layout.block_bytes


class Staging:
    """Safe to call from any thread. A copy has completed when its call returns.

    On a GPU, copies run on side streams through a few slots, which are never held while waiting for the network.
    """

    def __init__(self, storage: KVStorage) -> None:
        self.block_bytes = storage.layout.block_bytes
        self.piece_blocks = piece_blocks(storage.layout)
        self._device = storage.tensor.device
        blocks = storage.tensor.flatten(1)
        # torch's gather moves an element a thread, so use the widest that divides a block.
        self._blocks = blocks.view(torch.int64) if self.block_bytes % 8 == 0 else blocks
        self._slots: SimpleQueue[tuple[torch.cuda.Stream, Tensor]] = SimpleQueue()
        for _ in range(_DEVICE_SLOTS if blocks.is_cuda else 0):
            slot = self._blocks.new_empty(self.piece_blocks, self._blocks.shape[1])
            self._slots.put((torch.cuda.Stream(self._device, priority=-1), slot))

    def host_buffer(self) -> Tensor:
        if self._blocks.is_cuda:
            torch.cuda.set_device(self._device)  # or pinning would make a context on the first GPU
        shape = self.piece_blocks, self._blocks.shape[1]
        return torch.empty(shape, dtype=self._blocks.dtype, pin_memory=self._blocks.is_cuda)

    def read(self, blocks: Sequence[int], host: Tensor) -> None:
        with self._slot(host) as slot:
            torch.index_select(self._blocks, 0, self._indices(blocks), out=slot)
            host.copy_(slot, non_blocking=True)

    def write(self, blocks: Sequence[int], host: Tensor) -> None:
        with self._slot(host) as slot:
            self._blocks.index_copy_(0, self._indices(blocks), slot.copy_(host, non_blocking=True))

    def _indices(self, blocks: Sequence[int]) -> Tensor:
        return torch.tensor(blocks, pin_memory=self._blocks.is_cuda).to(self._device, non_blocking=True)

    @contextmanager
    def _slot(self, host: Tensor) -> Iterator[Tensor]:
        if not self._blocks.is_cuda:
            yield host
            return
        stream, slot = self._slots.get()
        try:
            with torch.cuda.stream(stream):
                yield slot[: len(host)]
        finally:
            stream.synchronize()
            self._slots.put((stream, slot))


def as_bytes(host: Tensor) -> memoryview:
    return host.view(torch.uint8).numpy().data.cast("B")
