"""Copies between scattered rows of a pool and a contiguous buffer on the host."""

import weakref

import numpy as np
import torch

from disagg.kernels.interface import Ints
from disagg.kvcache.storage import KVStorage, shareable
from disagg.transfer import cuda
from disagg.transfer.interface import piece_rows, run_starts

# Scattered rows go from the host to a GPU at full speed in runs of this size. In runs of 18 KiB they are twenty times
# slower, and they hold up the card's kernels.
LEAST_UPLOAD_BYTES = 64 * 2**10


class StagingBuffer:
    """A buffer for one piece, used by one thread at a time. A copy has completed when its call returns.

    For a pool on a GPU, the buffer is pinned and has a side stream. It takes no memory on the device.
    """

    def __init__(self, storage: KVStorage) -> None:
        self._rows, self._row_bytes = storage.rows, storage.layout.row_bytes
        self._stream, device = None, self._rows.device
        memory, self.file = shareable(piece_rows(self._row_bytes) * self._row_bytes)
        self._host, self._bytes = memory.view(self._rows.dtype).view(-1, self._rows.shape[1]), memory.numpy().data
        if device.type == "cuda":
            weakref.finalize(self, cuda.pin(memory, device)).atexit = False
            self._stream = torch.cuda.Stream(device, priority=-1)
            # A blocking event sleeps, where the stream's own wait would spin a core that the sockets need.
            self._done = torch.cuda.Event(blocking=True)

    def payload(self, rows: int) -> memoryview:
        return self._bytes[: rows * self._row_bytes]

    def read(self, rows: Ints) -> None:
        if self._stream is None:
            torch.index_select(self._rows, 0, torch.from_numpy(rows), out=self._host[: len(rows)])
        else:
            in_pool, on_host, sizes = self._runs(rows)
            self._copy(on_host, in_pool, sizes, self._stream)

    def write(self, rows: Ints) -> None:
        if self._stream is None:
            self._rows.index_copy_(0, torch.from_numpy(rows), self._host[: len(rows)])
        else:
            self._copy(*self._runs(rows), self._stream)

    def _runs(self, rows: Ints) -> tuple[Ints, Ints, Ints]:
        """Each contiguous run's address in the pool, its address on the host, and its size in bytes."""
        assert rows.min() >= 0 and rows.max() < len(self._rows), "the driver would not notice"
        starts, size = run_starts(rows), self._row_bytes
        in_pool, on_host = self._rows.data_ptr() + rows[starts] * size, self._host.data_ptr() + starts * size
        return in_pool, on_host, np.diff(starts, append=len(rows)) * size

    def _copy(self, destinations: Ints, sources: Ints, sizes: Ints, stream: torch.cuda.Stream) -> None:
        try:
            cuda.copy_many(destinations, sources, sizes, stream)
        finally:
            stream.record_event(self._done).synchronize()
