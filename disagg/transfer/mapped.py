"""A link to a pool that is mapped into this process. A piece is one gather, and the source does nothing."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.interface import Ints
from disagg.kernels.upload import upload
from disagg.transfer.interface import Site, TransferError, in_pieces, piece_rows

# Such a copy takes under a millisecond, and each one interrupts a prefill that shares the card.
_LEAST_GPU_BYTES = 128 * 2**20


class MappedLink:
    def __init__(self, site: Site, theirs: Tensor, unmap: Callable[[], None]) -> None:
        """`theirs` is the peer's pool as bytes. `unmap` is called once nothing reads it any more."""
        self._ours = ours = site.storage.rows
        self._theirs = theirs[: len(theirs) - len(theirs) % ours[0].nbytes].view(ours.dtype).view(-1, ours.shape[1])
        self._copy_rows, self._unmap = site.kernels.copy_rows, unmap
        self._stream = torch.cuda.Stream(ours.device, priority=-1) if ours.is_cuda else None
        self._piece_rows = len(ours) if ours.is_cuda else piece_rows(site.storage.layout.row_bytes)
        self._threads = ThreadPoolExecutor(1 if ours.is_cuda else 2, "kv-copy")
        self.least_bytes = _LEAST_GPU_BYTES if ours.is_cuda else 0

    def pull(self, grant: str, theirs: Ints, ours: Ints) -> list[Future[int]]:
        return [self._threads.submit(self._pull, *piece) for piece in in_pieces(theirs, ours, self._piece_rows)]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        threading.Thread(target=self._let_go, daemon=True).start()

    def _pull(self, theirs: Ints, ours: Ints) -> int:
        if theirs.min() < 0 or theirs.max() >= len(self._theirs):
            raise TransferError("a block lies outside the peer's pool")
        if self._stream is None:
            self._copy(theirs, ours)
        else:
            torch.cuda.set_device(self._ours.device)
            with torch.cuda.stream(self._stream):
                self._copy(theirs, ours)
            self._stream.synchronize()
        return len(ours) * self._ours[0].nbytes

    def _copy(self, theirs: Ints, ours: Ints) -> None:
        self._copy_rows(self._theirs, self._ours, upload(np.stack([theirs, ours], axis=1), self._ours.device))

    def _let_go(self) -> None:
        self._threads.shutdown()
        del self._theirs
        self._unmap()
