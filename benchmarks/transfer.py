"""1 GiB from pool to pool by each transport, beside bare sockets: `python -m benchmarks.transfer`."""

import importlib.util
import random
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import msgspec
import torch

from benchmarks.measure import print_header, print_row
from disagg.kernels.selection import kernels_for
from disagg.kvcache.storage import KVStorage
from disagg.protocol.layout import KVLayout
from disagg.protocol.messages import Export
from disagg.transfer.agent import Connect, Grant, Open, Pull, TransferAgent, TransferCommand
from disagg.transfer.interface import PIECE_BYTES
from disagg.transfer.tcp import SOCKETS

LAYOUT = KVLayout(kind="gqa", layers=32, heads=8, head_dim=128, dtype="bfloat16", block_size=16)
BLOCKS = 512
TOTAL = BLOCKS * LAYOUT.block_bytes
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

_kept: list[object] = []


class Pool:
    def __init__(self, transport: str, readable: bool) -> None:
        torch.set_num_threads(1)
        self.storage = KVStorage(LAYOUT, BLOCKS, DEVICE)
        self.storage.rows.random_()
        self._agent = TransferAgent(self.storage, kernels_for(DEVICE))
        self.export = self.order(Open(transport, "127.0.0.1", 0, readable))

    def order(self, order: TransferCommand) -> bytes:
        return self._agent.handle(order).result()

    def sums(self) -> list[int]:
        return self.storage.rows.view(-1, LAYOUT.block_bytes // 8)[:BLOCKS].sum(dim=1).tolist()


def export_pool(transport: str) -> tuple[bytes, list[int]]:
    _kept.append(pool := Pool(transport, readable=True))
    pool.order(Grant("all", list(range(BLOCKS))))
    return pool.export, pool.sums()


def serve_bare_sockets() -> int:
    listener, piece, threads = (
        socket.create_server(("127.0.0.1", 0)),
        random.randbytes(PIECE_BYTES),
        ThreadPoolExecutor(SOCKETS),
    )

    def send() -> None:
        with listener.accept()[0] as connection:
            while connection.recv(1):
                for _ in range(TOTAL // SOCKETS // PIECE_BYTES):
                    connection.sendall(piece)

    _kept.extend(threads.submit(send) for _ in range(SOCKETS))
    return listener.getsockname()[1]


def rate(work: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return TOTAL / statistics.median(times[1:])


def bare_rate(port: int) -> float:
    ends = [(socket.create_connection(("127.0.0.1", port)), bytearray(PIECE_BYTES)) for _ in range(SOCKETS)]

    def receive(connection: socket.socket, buffer: bytearray) -> None:
        connection.sendall(b".")
        left = TOTAL // SOCKETS
        while left:
            left -= connection.recv_into(buffer, min(left, PIECE_BYTES), socket.MSG_WAITALL)

    with ThreadPoolExecutor(SOCKETS) as threads:
        result = rate(lambda: list(threads.map(receive, *zip(*ends, strict=True))))
    for connection, _ in ends:
        connection.close()
    return result


def pool_rate(source: ProcessPoolExecutor, transport: str) -> float:
    export, sums = source.submit(export_pool, transport).result()
    pool = Pool(transport, readable=False)
    pool.order(Connect("peer", "127.0.0.1", [msgspec.msgpack.decode(export, type=Export)]))
    theirs, ours = (random.sample(range(BLOCKS), BLOCKS) for _ in range(2))
    result = rate(lambda: pool.order(Pull("peer", "all", theirs, ours, (0, LAYOUT.layers))))
    received = pool.sums()
    if [received[block] for block in ours] != [sums[block] for block in theirs]:
        raise SystemExit(f"the bytes that came by {transport} differ, so its time means nothing")
    return result


def main() -> None:
    transports = [
        "tcp",
        "cuda-ipc" if DEVICE.type == "cuda" else "shm",
        *["nixl"] * bool(importlib.util.find_spec("nixl")),
    ]
    print_header(f"Scattered blocks on {DEVICE}", "GB/s", "Of bare sockets")
    with ProcessPoolExecutor(1, get_context("spawn")) as source:
        bare = bare_rate(source.submit(serve_bare_sockets).result())
        print_row(f"{SOCKETS} bare sockets", f"{bare / 1e9:.1f}", "")
        for transport in transports:
            ours = pool_rate(source, transport)
            print_row(transport, f"{ours / 1e9:.1f}", f"{ours / bare:.2f}")


if __name__ == "__main__":
    main()
