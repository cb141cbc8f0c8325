"""How rank 0 starts and drives the other ranks. Only it schedules and samples, and they run what it sends."""

import itertools
import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

import msgspec

from disagg.config.errors import DisaggError
from disagg.engine.forward import Batch


class Setup(msgspec.Struct, tag=True):
    model: str
    settings: str  # EngineSettings, as JSON
    sharers: int
    rendezvous: str


class Call(msgspec.Struct, tag=True):
    """StepA command other than a step, which goes to the handler that the rank was started with."""

    id: int
    payload: bytes


class Answer(msgspec.Struct):
    id: int | None  # None: the rank is about to end
    payload: bytes = b""
    error: str | None = None


class Pipe:
    """An ordered channel between two ranks. Sending never waits."""

    def __init__(self, end: socket.socket, incoming: object) -> None:
        self._socket = end
        self._connection = Connection(os.dup(end.fileno()))
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="rank-writer", daemon=True)
        self._writer.start()

    def send(self, message: msgspec.Struct) -> None:
        self._outbox.put(msgspec.msgpack.encode(message))

    def __iter__(self) -> Iterator[object]:
        """The incoming messages, until the other rank ends."""
        with suppress(EOFError, OSError):
            while True:
                yield self._decode(self._connection.recv_bytes())

    def close(self) -> None:
        self._outbox.put(None)
        self._writer.join(1.0)

    def _write(self) -> None:
        with self._socket, suppress(OSError):
            while (data := self._outbox.get()) is not None:
                self._connection.send_bytes(data)
            self._socket.shutdown(socket.SHUT_RDWR)


class Followers:
    """Ranks 1 and up, which run `module`. They end when this is collected or its process dies, however it does."""

    def __init__(self, module: str, ranks: int, model: str, settings: str, sharers: int) -> None:
        rendezvous_fd, self.rendezvous = _make_rendezvous_file()
        self.lost: Future[None] = Future()  # fails when any rank ends
        self._calls: dict[int, Future[bytes]] = {}
        self._ids = itertools.count()
        pairs = [socket.socketpair() for _ in range(1, ranks)]
        fds = [theirs.fileno() for _, theirs in pairs]
        command = [sys.executable, "-P", "-m", module, *map(str, fds)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[*fds, rendezvous_fd])
        threading.Thread(target=process.wait, name="rank-reaper", daemon=True).start()
        self._pipes = [Pipe(ours, Answer) for ours, _ in pairs]
        for rank, (pipe, (_, theirs)) in enumerate(zip(self._pipes, pairs, strict=True), 1):
            theirs.close()
            pipe.send(Setup(model, settings, sharers, self.rendezvous))
            arguments = rank, pipe, self._calls, self.lost
            threading.Thread(target=_read_answers, args=arguments, name="rank-reader", daemon=True).start()
            weakref.finalize(self, pipe.close)

    def run(self, batch: Batch) -> None:
        for pipe in self._pipes:
            pipe.send(batch)

    def call(self, payload: bytes) -> list[Future[bytes]]:
        """Each rank takes calls and batches in the order in which they were sent."""
        answers = []
        for pipe in self._pipes:
            call = Call(next(self._ids), payload)
            answers.append(self._calls.setdefault(call.id, Future()))
            pipe.send(call)
        return answers

    def unless_lost(self, wait: Callable[[], object]) -> object:
        """Run a blocking call, and raise if a rank ends meanwhile, since the call would then never return."""
        waited: Future[object] = Future()
        threading.Thread(target=_settle, args=(waited, wait), daemon=True).start()
        self.lost.add_done_callback(lambda lost: _settle(waited, lost.result))
        return waited.result()


def _make_rendezvous_file() -> tuple[int, str]:
    """The descriptor and the path of a file through which ranks find each other.

    NCCL's monitor polls the file for as long as its group lives, and torch writes to it as the group is destroyed, so
    it is never closed. On Linux it is in no folder, so that even ranks that are killed leave nothing behind.
    """
    if sys.platform != "linux":
        return tempfile.mkstemp(prefix="disagg-ranks-")
    fd = os.memfd_create("disagg-ranks")
    return fd, f"/proc/self/fd/{fd}"


def _settle(future: Future[object], work: Callable[[], object]) -> None:
    with suppress(Exception):  # it may be settled already
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def _read_answers(rank: int, pipe: Pipe, calls: dict[int, Future[bytes]], lost: Future[None]) -> None:
    reason = f"tensor-parallel rank {rank} has ended, so its whole worker does"
    for answer in pipe:
        assert isinstance(answer, Answer)
        if answer.id is None:
            reason = answer.error or reason
        elif answer.error is None:
            calls.pop(answer.id).set_result(answer.payload)
        else:
            calls.pop(answer.id).set_exception(DisaggError(answer.error))
    with suppress(Exception):  # another rank may have been first
        lost.set_exception(DisaggError(reason))
