"""RDMA between hosts, through NIXL on its UCX back end."""

import ipaddress
import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from disagg.kernels.interface import Ints
from disagg.transfer import cuda
from disagg.transfer.interface import Link, Site, TransferError, in_pieces, run_starts

VERBS_DEVICES = Path("/dev/infiniband")

_PIECE_BYTES = 64 * 2**20
_SLOWEST_POLL_S = 0.01


def has_rdma() -> bool:
    """Whether this process may use an RDMA device. Without one, UCX would only be TCP with no checksum.

    A Pod sees its node's devices in /sys, and may see their files too, without having been given any.
    """
    for path in VERBS_DEVICES.glob("uverbs*"):
        with suppress(OSError):
            os.close(os.open(path, os.O_RDWR))
            return True
    return False


class _Pool(NamedTuple):
    start: int
    rows: int
    memory_type: str
    device: int


class Nixl:
    def __init__(self, site: Site) -> None:
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        if ipaddress.ip_address(site.host).is_loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")  # otherwise UCX would listen on every interface
        try:
            import nixl
        except ImportError:
            raise TransferError("it is not installed: pip install 'disagg[nixl]'") from None
        rows = site.storage.rows
        self.row_bytes = site.storage.layout.row_bytes
        self.pool = _Pool(rows.data_ptr(), len(rows), "VRAM" if rows.is_cuda else "DRAM", rows.device.index or 0)
        self._device, self._lock = rows.device, threading.Lock()
        self._links: Counter[str] = Counter()  # by peer
        self._agent: Any = None
        with self.agent():
            self._agent = nixl.nixl_agent(f"disagg-{secrets.token_hex(8)}", nixl.nixl_agent_config(backends=["UCX"]))
            self._agent.register_memory([(self.pool.start, rows.nbytes, self.pool.device, "")], self.pool.memory_type)

    @contextmanager
    def agent(self) -> Iterator[Any]:
        with self._lock:
            try:
                if self._device.type == "cuda":  # UCX uses the calling thread's context, and a new thread has none
                    cuda.bind(self._device)
                yield self._agent
            except Exception as error:  # NIXL's exceptions have no common base class
                raise TransferError(f"NIXL failed: {error}") from None

    def export(self) -> bytes:
        with self.agent() as agent:
            return msgspec.msgpack.encode((agent.get_agent_metadata(), self.pool))

    def connect(self, host: str, address: bytes) -> Link:
        metadata, pool = msgspec.msgpack.decode(address, type=tuple[bytes, _Pool])
        with self.agent() as agent:
            peer = agent.add_remote_agent(metadata)
            self._links[peer] += 1
        return _NixlLink(self, peer, pool)

    def disconnect(self, peer: str) -> None:
        with suppress(TransferError), self.agent() as agent:
            self._links -= Counter([peer])
            if peer not in self._links:
                agent.remove_remote_agent(peer)


class _NixlLink:
    least_bytes = least_block_bytes = 0

    def __init__(self, nixl: Nixl, peer: str, pool: _Pool) -> None:
        self._nixl, self._peer, self._pool = nixl, peer, pool
        self._threads = ThreadPoolExecutor(2, "kv-rdma")

    def pull(self, grant: str, theirs: Ints, ours: Ints) -> list[Future[int]]:
        pieces = in_pieces(theirs, ours, max(1, _PIECE_BYTES // self._nixl.row_bytes))
        return [self._threads.submit(self._pull, *piece) for piece in pieces]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        threading.Thread(target=self._release, daemon=True).start()

    def _pull(self, theirs: Ints, ours: Ints) -> int:
        """Read one piece, with no deadline, since NIXL cannot abort.

        Until it returns, the rows stay pinned in quarantine.
        """
        if theirs.min() < 0 or theirs.max() >= self._pool.rows:
            raise TransferError("a block lies outside the peer's pool")
        # One descriptor for each run that is contiguous on both sides.
        firsts = run_starts(theirs, ours)
        lengths = np.diff(firsts, append=len(ours))
        with self._nixl.agent() as agent:
            local = self._describe(agent, self._nixl.pool, ours[firsts], lengths)
            handle = agent.initialize_xfer(
                "READ", local, self._describe(agent, self._pool, theirs[firsts], lengths), self._peer
            )
            state = agent.transfer(handle)
        began = time.monotonic()
        while state == "PROC":
            time.sleep(min((time.monotonic() - began) / 16, _SLOWEST_POLL_S))
            with self._nixl.agent() as agent:
                state = agent.check_xfer_state(handle)
        with self._nixl.agent() as agent:
            agent.release_xfer_handle(handle)
        if state != "DONE":
            raise TransferError("NIXL's transfer failed")
        return len(ours) * self._nixl.row_bytes

    def _describe(self, agent: Any, pool: _Pool, firsts: Ints, lengths: Ints) -> Any:
        size = self._nixl.row_bytes
        runs = np.stack([pool.start + firsts * size, lengths * size, np.full(len(firsts), pool.device)], axis=1)
        return agent.get_xfer_descs(runs.astype(np.uint64), pool.memory_type)

    def _release(self) -> None:
        self._threads.shutdown()
        self._nixl.disconnect(self._peer)
