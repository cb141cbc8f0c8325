"""Links to a pool that is mapped into this process. The receiver copies, and the source does nothing."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.interface import Ints
from disagg.kernels.upload import upload
from disagg.transfer import cuda
from disagg.transfer.interface import PIECE_BYTES, Site, TransferError, in_pieces, run_starts


class MappedLink:
    """To a pool in the host's memory. Each piece is one gather."""

    least_bytes, piece_bytes, threads = 0, PIECE_BYTES, 2

    def __init__(self, site: Site, theirs: Tensor, unmap: Callable[[], None]) -> None:
        """`theirs` is the peer's pool as bytes. `unmap` is called once nothing reads it any more."""
        self._ours = ours = site.storage.rows
        self._row_bytes = site.storage.layout.row_bytes
        self._theirs = theirs[: len(theirs) - len(theirs) % self._row_bytes].view(ours.dtype).view(-1, ours.shape[1])
        self._copy_rows, self._unmap = site.kernels.copy_rows, unmap
        self._threads = ThreadPoolExecutor(self.threads, "kv-copy")

    def pull(self, grant: str, theirs: Ints, ours: Ints) -> list[Future[int]]:
        pieces = in_pieces(theirs, ours, max(self.piece_bytes // self._row_bytes, 1))
        return [self._threads.submit(self._pull, *piece) for piece in pieces]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        threading.Thread(target=self._let_go, daemon=True).start()

    def _pull(self, theirs: Ints, ours: Ints) -> int:
        if theirs.min() < 0 or theirs.max() >= len(self._theirs):
            raise TransferError("a block lies outside the peer's pool")
        self._copy(theirs, ours)
        return len(ours) * self._row_bytes

    def _copy(self, theirs: Ints, ours: Ints) -> None:
        self._copy_rows(self._theirs, self._ours, upload(np.stack([theirs, ours], axis=1), self._ours.device))

    def _let_go(self) -> None:
        self._threads.shutdown()
        del self._theirs
        self._unmap()


class GatherLink(MappedLink):
    """To a pool on the same GPU. A gather kernel moves a GiB in under a millisecond, so it goes ahead of any step."""

    # Each copy interrupts the prefill that shares the card, so there should be few of them.
    least_bytes, piece_bytes, threads = 128 * 2**20, 4 * 2**30, 1

    def __init__(self, site: Site, theirs: Tensor, unmap: Callable[[], None]) -> None:
        super().__init__(site, theirs, unmap)
        self._stream = torch.cuda.Stream(self._ours.device, priority=-1)

    def _copy(self, theirs: Ints, ours: Ints) -> None:
        torch.cuda.set_device(self._ours.device)
        with torch.cuda.stream(self._stream):
            super()._copy(theirs, ours)
        self._stream.synchronize()


class PeerLink(MappedLink):
    """To a pool on another GPU. A kernel would hold the multiprocessors while it waited for PCIe, and stall decoding.

    So the copy engines move it, in pieces short enough that a step's own inputs do not wait long behind one.
    """

    piece_bytes, threads = 32 * 2**20, 1

    def __init__(self, site: Site, theirs: Tensor, unmap: Callable[[], None]) -> None:
        super().__init__(site, theirs, unmap)
        self._stream = torch.cuda.Stream(self._ours.device)

    def _copy(self, theirs: Ints, ours: Ints) -> None:
        assert ours.min() >= 0 and ours.max() < len(self._ours), "the driver would not notice"
        starts, size = run_starts(theirs, ours), self._row_bytes
        targets, sources = self._ours.data_ptr() + ours[starts] * size, self._theirs.data_ptr() + theirs[starts] * size
        cuda.bind(self._ours.device)
        try:
            cuda.copy_many(targets, sources, np.diff(starts, append=len(ours)) * size, self._stream)
        finally:
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
