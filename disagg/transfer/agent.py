"""The transports and links of one storage on one rank, driven by commands that can cross a pipe."""

import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash

from disagg.config.errors import DisaggError
from disagg.kernels.interface import Kernels
from disagg.kvcache.storage import KVStorage
from disagg.protocol.messages import Export
from disagg.transfer.cuda_ipc import CudaIpc
from disagg.transfer.interface import Grants, Link, Site, TransferError, Transport, TransportKind
from disagg.transfer.nixl import Nixl, has_rdma
from disagg.transfer.routes import Relay, Route, routes_from_peer, routes_from_siblings
from disagg.transfer.shm import SharedMemory
from disagg.transfer.tcp import Tcp

TRANSPORTS: dict[str, TransportKind] = {
    "cuda-ipc": CudaIpc,
    "shm": SharedMemory,
    "nixl": Nixl,
    "tcp": Tcp,
}  # best first

_PROBE = "probe"
_PROBE_TIMEOUT_S = 4.0


class Open(msgspec.Struct, tag=True):
    """Answered by an `Export`, which has no addresses unless the pool is to be read."""

    transport: str
    host: str
    port: int
    readable: bool = True


class Grant(msgspec.Struct, tag=True):
    name: str
    blocks: list[int]


class Revoke(msgspec.Struct, tag=True):
    name: str


class Connect(msgspec.Struct, tag=True):
    """Answered by a list of `Choice`, one for each rank that this one will read."""

    link: str
    host: str
    exports: list[Export]
    relay: Relay | None = None  # if they are this worker's own ranks, which of those this link reads
    is_host_tier: bool = False  # they are of the peer's host tier, which TCP can read whatever transport was named


class Pull(msgspec.Struct, tag=True):
    """Answered by the bytes that came by each transport, once nothing more will be written."""

    link: str
    grant: str
    theirs: list[int]
    ours: list[int]
    layers: tuple[int, int]


class Disconnect(msgspec.Struct, tag=True):
    link: str


TransferCommand = Open | Grant | Revoke | Connect | Pull | Disconnect


class Choice(msgspec.Struct, frozen=True):
    transport: str
    passed_over: str  # the better transports, each with the reason why it was not used
    least_bytes: int
    least_block_bytes: int


class _Leg(NamedTuple):
    """The part of a link that reads one of the peer's ranks."""

    route: Route
    link: Link
    choice: Choice


class TransferAgent:
    def __init__(self, storage: KVStorage, kernels: Kernels, host: str = "") -> None:
        """If its worker has several machines, `host` is the address of this one."""
        self._storage, self._kernels, self._grants, self._host = storage, kernels, Grants(), host
        self._transports: dict[str, Transport] = {}
        self._unavailable: dict[str, str] = {}
        self._links: dict[str, Future[list[_Leg]]] = {}
        self._slow_work = ThreadPoolExecutor(4, "kv-connect")
        self._probing = threading.Lock()  # all probes land in one row

    def handle(self, command: TransferCommand) -> Future[bytes]:
        """Start on a command without waiting, and return its encoded answer. A grant takes effect at once."""
        match command:
            case Open():
                opened = self._slow_work.submit(self._open, command)
                return answer_after([opened], opened.result)
            case Grant():
                self._grants.grant(command.name, command.blocks)
            case Revoke():
                self._grants.revoke(command.name)
            case Connect():
                legs = self._links[command.link] = self._slow_work.submit(self._connect, command)
                return answer_after([legs], lambda: [choice for _, _, choice in legs.result()])
            case Pull():
                return self._pull(command)
            case Disconnect():
                if command.link in self._links:
                    self._links.pop(command.link).add_done_callback(_close_legs)
        return answer_after([], lambda: None)

    def _open(self, command: Open) -> Export:
        layout, rows = self._storage.layout, self._storage.rows
        if rows.is_cuda:
            torch.cuda.set_device(rows.device)
        host, port = self._host or command.host, command.port and command.port + layout.shard[0]
        site = self._site = Site(self._storage, self._kernels, self._grants, host, port)
        addresses: dict[str, bytes] = {}
        for name in TRANSPORTS if command.transport == "auto" else [command.transport]:
            try:
                if name == "nixl" and command.transport == "auto" and not has_rdma():
                    raise TransferError("there is no RDMA device")
                transport = TRANSPORTS[name](site)
                addresses |= {name: transport.export()} if command.readable else {}
                self._transports[name] = transport
            except Exception as error:  # the driver and the libraries raise their own kinds
                if command.transport != "auto":
                    raise DisaggError(
                        f"--kv-transport {name} cannot work here, as {error}; or leave it at auto"
                    ) from None
                self._unavailable[name] = str(error)
        probe_row = self._storage.num_blocks * layout.block_rows
        rows[probe_row] = torch.frombuffer(bytearray(secrets.token_bytes(layout.row_bytes)), dtype=rows.dtype)
        self._grants.grant(_PROBE, [self._storage.num_blocks])
        return Export(layout, addresses, probe_row, self._digest(probe_row), self._host)

    def _connect(self, command: Connect) -> list[_Leg]:
        ours, relay = self._storage.layout, command.relay
        layouts = [export.layout for export in command.exports]
        transports = self._transports
        if command.is_host_tier and "tcp" not in transports:
            transports = transports | {"tcp": Tcp(self._site)}
        with ExitStack() as on_failure:
            legs = []
            for route in routes_from_siblings(ours, relay) if relay else routes_from_peer(ours, layouts):
                link, choice = self._best_link(command.host, command.exports[route.source_rank], transports)
                on_failure.callback(link.close)
                legs.append(_Leg(route, link, choice))
            on_failure.pop_all()
        return legs

    def _best_link(self, host: str, export: Export, transports: dict[str, Transport]) -> tuple[Link, Choice]:
        reasons: list[str] = []
        for name in TRANSPORTS:
            try:
                if name in self._unavailable:
                    raise TransferError(self._unavailable[name])
                if name not in transports:
                    continue  # another was named
                if name not in export.addresses:
                    raise TransferError("the peer does not offer it")
                link = transports[name].connect(export.host or host, export.addresses[name])
                self._prove(link, export)
                return link, Choice(name, "; ".join(reasons), link.least_bytes, link.least_block_bytes)
            except Exception as error:  # whatever is wrong with this one, the next may work
                reasons.append(f"{name}: {error}")
        raise TransferError(f"no transport works ({'; '.join(reasons)}): give both the same --kv-transport")

    def _prove(self, link: Link, export: Export) -> None:
        """Pull a row of random bytes, and see that they are the peer's."""
        landing = len(self._storage.rows) - 1
        with self._probing, ExitStack() as on_failure:
            on_failure.callback(link.close)
            self._storage.rows[landing] = 0
            self._digest(landing)  # which waits for that
            try:
                link.pull(_PROBE, np.array([export.probe_row]), np.array([landing]))[0].result(_PROBE_TIMEOUT_S)
            except TimeoutError:
                raise TransferError("a test copy did not finish") from None
            if self._digest(landing) != export.probe_digest:
                raise TransferError("a test copy gave the wrong bytes")
            on_failure.pop_all()

    def _digest(self, row: int) -> int:
        return xxhash.xxh3_64_intdigest(self._storage.rows[row].cpu().numpy().data)

    def _pull(self, command: Pull) -> Future[bytes]:
        pieces: list[tuple[str, Future[int]]] = []
        for route, link, choice in self._links[command.link].result():
            theirs, ours = route.rows(command.theirs, command.ours, range(*command.layers))
            pieces += (
                [(choice.transport, piece) for piece in link.pull(command.grant, theirs, ours)] if len(ours) else []
            )

        def total() -> dict[str, int]:
            if any(piece.cancelled() for _, piece in pieces):
                raise TransferError("the link was closed")
            return {name: sum(piece.result() for other, piece in pieces if other == name) for name in dict(pieces)}

        return answer_after([piece for _, piece in pieces], total)


def _close_legs(legs: Future[list[_Leg]]) -> None:
    for _, link, _ in [] if legs.exception() else legs.result():
        link.close()


def answer_after(waits: Sequence[Future[Any]], result: Callable[[], object]) -> Future[bytes]:
    """A future for the encoded `result()`, which is called once all of `waits` have ended, in whatever way."""
    answer: Future[bytes] = Future()

    def carry_on(index: int, _: object = None) -> None:
        index = next((i for i in range(index, len(waits)) if not waits[i].done()), len(waits))
        if index < len(waits):
            waits[index].add_done_callback(partial(carry_on, index + 1))
            return
        try:
            answer.set_result(msgspec.msgpack.encode(result()))
        except Exception as error:
            answer.set_exception(error)

    carry_on(0)
    return answer
