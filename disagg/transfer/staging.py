"""Between scattered rows of a pool and a contiguous buffer on the host."""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

import torch
from torch import Tensor

from disagg.kernels.interface import Ints
from disagg.kernels.upload import upload
from disagg.kvcache.storage import KVStorage
from disagg.protocol.layout import KVLayout
from disagg.transfer.interface import piece_rows

SLOTS = 8  # on a GPU; and as many buffers on the host for each peer


def staging_bytes(layout: KVLayout) -> int:
    return SLOTS * piece_rows(layout.row_bytes) * layout.row_bytes


class Staging:
    """Safe to call from any thread. A copy has completed when its call returns.

    On a GPU, copies run on side streams through a few slots, which are never held while waiting for the network.
    """

    def __init__(self, storage: KVStorage) -> None:
        self.piece_rows = piece_rows(storage.layout.row_bytes)
        self._rows = rows = storage.rows
        self._slots: SimpleQueue[tuple[torch.cuda.Stream, Tensor]] = SimpleQueue()
        for _ in range(SLOTS if rows.is_cuda else 0):
            self._slots.put(
                (torch.cuda.Stream(rows.device, priority=-1), rows.new_empty(self.piece_rows, rows.shape[1]))
            )

    def host_buffer(self) -> Tensor:
        if self._rows.is_cuda:
            torch.cuda.set_device(self._rows.device)  # or pinning would make a context on the first GPU
        return torch.empty(self.piece_rows, self._rows.shape[1], dtype=self._rows.dtype, pin_memory=self._rows.is_cuda)

    def read(self, rows: Ints, host: Tensor) -> None:
        with self._slot(host) as slot:
            torch.index_select(self._rows, 0, upload(rows, self._rows.device), out=slot)
            host.copy_(slot, non_blocking=True)

    def write(self, rows: Ints, host: Tensor) -> None:
        with self._slot(host) as slot:
            self._rows.index_copy_(0, upload(rows, self._rows.device), slot.copy_(host, non_blocking=True))

    @contextmanager
    def _slot(self, host: Tensor) -> Iterator[Tensor]:
        if not self._rows.is_cuda:
            yield host
            return
        stream, slot = self._slots.get()
        try:
            with torch.cuda.stream(stream):
                yield slot[: len(host)]
        finally:
            # A blocking event sleeps, where the stream's own wait would spin a core that the sockets need.
            stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
            self._slots.put((stream, slot))


def as_bytes(host: Tensor) -> memoryview:
    return host.view(torch.uint8).numpy().data.cast("B")
