"""Rows over TCP, on several sockets. Several pieces are under way on each, so it never idles while one is staged.

greeting  each end sends a nonce, and then its HMAC of both under the key that is part of the source's address
request   magic, length of the grant's name (u16), rows (u32), the name, an i64 for each row
reply     granted (u8), XXH3 of the rows (u64), and if granted their bytes
"""

import hmac
import itertools
import os
import secrets
import socket
import struct
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import xxhash

from disagg.kernels.interface import Ints
from disagg.kvcache.storage import KVStorage, MemoryFile
from disagg.net.listen import listen
from disagg.transfer.interface import PIECE_BYTES, Link, Site, TransferError, in_pieces, piece_rows
from disagg.transfer.staging import LEAST_UPLOAD_BYTES, StagingBuffer

SOCKETS = 4  # for each pair of ranks; one socket is bound by one core
DEPTH = 4  # pieces under way on a socket: one being staged at each end, one on the wire, and one ready to follow it
STAGING_BYTES = SOCKETS * DEPTH * PIECE_BYTES  # at most, on the host, for each peer
TIMEOUT_S = 10

_MAGIC = b"DKV1"
_REQUEST = struct.Struct("<4sHI")
_REPLY = struct.Struct("<?Q")

_thread = threading.local()


class Tcp:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._key = secrets.token_hex(32).encode()  # it travels only over the control socket

    def export(self) -> bytes:
        listener = listen(self._site.host, self._site.port, "--transfer-port")
        threading.Thread(target=self._accept, args=(listener,), name="kv-accept", daemon=True).start()
        return b"%d:%b" % (listener.getsockname()[1], self._key)

    def connect(self, host: str, address: bytes) -> Link:
        port, _, key = address.partition(b":")
        return _TcpLink(self._site.storage, [_Channel((host, int(port)), key) for _ in range(SOCKETS)])

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                connection, _ = listener.accept()
                threading.Thread(target=self._serve, args=(connection,), name="kv-serve", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        """Serve one connection. It has its own threads and buffers, so a slow receiver holds up no other."""
        with connection, ExitStack() as threads, suppress(OSError, TransferError):
            _greet(connection, self._key, b"source", b"puller")
            tune(connection, receive_timeout_s=0)  # a link may be idle; keep-alive finds one that is dead
            senders = [threads.enter_context(ThreadPoolExecutor(1, "kv-send")) for _ in range(DEPTH)]
            sending: deque[Future[None]] = deque(maxlen=DEPTH)
            # The senders take strict turns. The kernel reads a buffer until the peer has received it, and the peer has
            # done so by the time that it asks for the next piece that uses this buffer.
            for sender in itertools.cycle(senders):
                request = self._next_request(connection)
                if len(sending) == DEPTH:
                    sending[0].result()
                sending.append(sender.submit(self._reply, connection, *request, sending[-1] if sending else None))

    def _reply(self, connection: socket.socket, name: str, rows: Ints, ahead: Future[None] | None) -> None:
        try:
            buffer, blocks = _thread_buffer(self._site.storage), rows // self._site.storage.layout.block_rows
            if granted := self._site.grants.cover(name, blocks):
                buffer.read(rows)
            # Again, since a revoked block may have been reused during the copy.
            granted = granted and self._site.grants.cover(name, blocks)
            payload = buffer.payload(len(rows) if granted else 0)
            header = _REPLY.pack(granted, _checksum(payload))
            if ahead is not None:
                ahead.result()
            connection.sendall(header)
            _send(connection, payload, buffer.file)
        except Exception:
            connection.shutdown(socket.SHUT_RDWR)  # otherwise the next reply would be taken for this one
            raise

    def _next_request(self, connection: socket.socket) -> tuple[str, Ints]:
        magic, name_length, count = _REQUEST.unpack(_receive(connection, _REQUEST.size))
        if magic != _MAGIC or not 0 < count <= piece_rows(self._site.storage.layout.row_bytes):
            raise TransferError("malformed request")
        name = _receive(connection, name_length).decode(errors="replace")
        return name, np.frombuffer(_receive(connection, 8 * count), "<i8")


class _Channel:
    """One socket of a link. Threads read their replies in the order in which they sent their requests."""

    def __init__(self, address: tuple[str, int], key: bytes) -> None:
        self._address, self._key = address, key
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None
        self._last_read = threading.Event()
        self._last_read.set()
        self._closed = False

    def exchange(self, request: bytes, payload: memoryview) -> int | None:
        """Send a request, receive the reply into `payload`, and return its checksum, or None if it was not granted."""
        connection, read = None, threading.Event()
        try:
            with self._lock:
                turn, self._last_read = self._last_read, read
                connection = self._connection or self._connect()
                connection.sendall(request)
            turn.wait()
            granted, checksum = _REPLY.unpack(_receive(connection, _REPLY.size))
            if granted:
                _receive_into(connection, payload)
            return checksum if granted else None
        except OSError as error:
            self.drop(connection)
            raise TransferError(f"the connection failed: {error}") from None
        finally:
            read.set()

    def drop(self, connection: socket.socket | None) -> None:
        if self._connection is connection:
            self._connection = None
        with suppress(OSError):
            if connection is not None:
                connection.shutdown(socket.SHUT_RDWR)  # unlike closing, this wakes a thread that waits on it

    def close(self) -> None:
        self._closed = True
        self.drop(self._connection)

    def _connect(self) -> socket.socket:
        self._connection = connection = socket.create_connection(self._address, TIMEOUT_S)
        try:
            if self._closed:
                raise ConnectionError("the link is closed")
            _greet(connection, self._key, b"puller", b"source")
        except OSError:
            self.drop(connection)
            raise
        return connection


class _TcpLink:
    least_bytes = 0

    def __init__(self, storage: KVStorage, channels: list[_Channel]) -> None:
        self._storage, self.least_block_bytes = storage, LEAST_UPLOAD_BYTES if storage.rows.is_cuda else 0
        self._channels = [(channel, ThreadPoolExecutor(DEPTH, "kv-receive")) for channel in channels]
        self._turns = itertools.cycle(self._channels)

    def pull(self, grant: str, theirs: Ints, ours: Ints) -> list[Future[int]]:
        pieces = in_pieces(theirs, ours, piece_rows(self._storage.layout.row_bytes))
        return [
            threads.submit(self._pull, channel, grant.encode(), *piece)
            for piece, (channel, threads) in zip(pieces, self._turns, strict=False)
        ]

    def close(self) -> None:
        for channel, threads in self._channels:
            threads.shutdown(wait=False, cancel_futures=True)
            channel.close()

    def _pull(self, channel: _Channel, grant: bytes, theirs: Ints, ours: Ints) -> int:
        buffer = _thread_buffer(self._storage)
        payload = buffer.payload(len(ours))
        request = _REQUEST.pack(_MAGIC, len(grant), len(theirs)) + grant + theirs.astype("<i8").tobytes()
        checksum = channel.exchange(request, payload)
        if checksum is None:
            raise TransferError("the lease is gone")
        if checksum != _checksum(payload):
            raise TransferError("a piece failed its checksum")
        buffer.write(ours)
        return len(payload)


def tune(connection: socket.socket, receive_timeout_s: int) -> None:
    """Set a socket's options, and leave its timeouts to the kernel.

    With Python's timeouts, a piece would take many calls, each of which would wait for the GIL.
    """
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", receive_timeout_s, 0))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", TIMEOUT_S, 0))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _greet(connection: socket.socket, key: bytes, ours: bytes, theirs: bytes) -> None:
    tune(connection, TIMEOUT_S)
    connection.sendall(our_nonce := secrets.token_bytes(16))
    their_nonce = _receive(connection, 16)
    connection.sendall(hmac.digest(key, ours + their_nonce + our_nonce, "sha256"))
    if not hmac.compare_digest(_receive(connection, 32), hmac.digest(key, theirs + our_nonce + their_nonce, "sha256")):
        raise ConnectionError("the peer does not hold the key")


def _checksum(payload: memoryview) -> int:
    digest = xxhash.xxh3_64()
    digest.update(payload)  # this releases the GIL
    return digest.intdigest()


def _thread_buffer(storage: KVStorage) -> StagingBuffer:
    """This thread's staging buffer, which is freed when the thread ends."""
    if not hasattr(_thread, "buffer"):
        _thread.buffer = StagingBuffer(storage)
    return _thread.buffer


def _send(connection: socket.socket, payload: memoryview, file: MemoryFile | None) -> None:
    """Send a payload. If it lies at the start of a file, it is sent from there, so that the kernel makes no copy."""
    sent = 0
    while file and sent < len(payload):
        sent += os.sendfile(connection.fileno(), file.fd, sent, len(payload) - sent)
    connection.sendall(payload[sent:])


def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    _receive_into(connection, memoryview(data))
    return data


def _receive_into(connection: socket.socket, view: memoryview) -> None:
    while view:
        try:
            count = connection.recv_into(view, 0, socket.MSG_WAITALL)
        except BlockingIOError:
            raise TimeoutError(f"nothing came for {TIMEOUT_S} s") from None
        if not count:
            raise ConnectionError("closed by the peer")
        view = view[count:]
