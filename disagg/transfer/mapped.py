"""Links to a pool that is mapped into this process. The receiver copies, and the source does nothing."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.interface import Ints
from disagg.kernels.upload import upload
from disagg.transfer import cuda
from disagg.transfer.interface import PIECE_BYTES, Site, TransferError, in_pieces, run_starts


class MappedLink(ABC):
    """Cuts a pull into pieces, checks them, and gives each to a thread."""

    least_bytes, least_block_bytes, piece_bytes, threads = 0, 0, PIECE_BYTES, 1

    def __init__(self, site: Site, peer_bytes: int, unmap: Callable[[], None]) -> None:
        """Link to a pool of `peer_bytes`. `unmap` is called once nothing reads that pool any more."""
        self._ours, self._row_bytes, self._unmap = site.storage.rows, site.storage.layout.row_bytes, unmap
        self._peer_rows = peer_bytes // self._row_bytes
        self._threads = ThreadPoolExecutor(self.threads, "kv-copy")

    def pull(self, grant: str, theirs: Ints, ours: Ints) -> list[Future[int]]:
        pieces = in_pieces(theirs, ours, max(self.piece_bytes // self._row_bytes, 1))
        return [self._threads.submit(self._pull, *piece) for piece in pieces]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        threading.Thread(target=self._release, daemon=True).start()

    def _pull(self, theirs: Ints, ours: Ints) -> int:
        if theirs.min() < 0 or theirs.max() >= self._peer_rows:
            raise TransferError("a block lies outside the peer's pool")
        self._copy(theirs, ours)
        return len(ours) * self._row_bytes

    @abstractmethod
    def _copy(self, theirs: Ints, ours: Ints) -> None: ...

    def _release(self) -> None:
        self._threads.shutdown()
        self._unmap()


class TensorLink(MappedLink):
    """A link to a pool that is viewed as a tensor of bytes, as one in host memory is. Each piece is one gather."""

    threads = 2

    def __init__(self, site: Site, theirs: Tensor, unmap: Callable[[], None]) -> None:
        super().__init__(site, len(theirs), unmap)
        self._theirs = theirs[: self._peer_rows * self._row_bytes].view(self._ours.dtype).view(-1, self._ours.shape[1])
        self._copy_rows = site.kernels.copy_rows

    def _copy(self, theirs: Ints, ours: Ints) -> None:
        self._copy_rows(self._theirs, self._ours, upload(np.stack([theirs, ours], axis=1), self._ours.device))

    def _release(self) -> None:
        super()._release()
        del self._theirs  # a mapping of host memory lasts as long as its tensor


class GatherLink(TensorLink):
    """A link to a pool on the same GPU.

    A gather kernel moves a GiB in under a millisecond, so it is given priority over any step.
    """

    # Each copy interrupts the prefill that shares the card, so there should be few of them.
    least_bytes, piece_bytes, threads = 128 * 2**20, 4 * 2**30, 1

    def __init__(self, site: Site, theirs: cuda.Memory, unmap: Callable[[], None]) -> None:
        super().__init__(site, torch.as_tensor(theirs, device=site.storage.rows.device), unmap)
        assert self._theirs.data_ptr() == theirs.address, "torch copied the peer's pool instead of viewing it"
        self._stream = torch.cuda.Stream(self._ours.device, priority=-1)

    def _copy(self, theirs: Ints, ours: Ints) -> None:
        torch.cuda.set_device(self._ours.device)
        with torch.cuda.stream(self._stream):
            super()._copy(theirs, ours)
        self._stream.synchronize()


class PeerLink(MappedLink):
    """A link to a pool on another GPU, which the copy engines read.

    A kernel would hold the multiprocessors while it waited for PCIe, and stall decoding. The pieces are short, so that
    a step's own inputs do not wait long behind one.
    """

    piece_bytes = 32 * 2**20

    def __init__(self, site: Site, theirs: cuda.Memory, unmap: Callable[[], None]) -> None:
        super().__init__(site, theirs.nbytes, unmap)
        self._address, self._stream = theirs.address, torch.cuda.Stream(self._ours.device)

    def _copy(self, theirs: Ints, ours: Ints) -> None:
        assert ours.min() >= 0 and ours.max() < len(self._ours), "the driver would not notice"
        starts, size = run_starts(theirs, ours), self._row_bytes
        destinations, sources = self._ours.data_ptr() + ours[starts] * size, self._address + theirs[starts] * size
        cuda.bind(self._ours.device)
        try:
            cuda.copy_many(destinations, sources, np.diff(starts, append=len(ours)) * size, self._stream)
        finally:
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
