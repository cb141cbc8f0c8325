"""Blocks over TCP. The receiver pulls, so only it ever writes to its pool.

request   magic, length of the grant's name (u16), blocks (u32), the name, a u32 for each block
reply     granted (u8), XXH3 of the blocks (u64), and if granted their bytes
"""

import socket
import struct
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import xxhash

from disagg.transfer.staging import Staging, as_bytes

_MAGIC = b"DKV1"
_REQUEST = struct.Struct("<4sHI")
_REPLY = struct.Struct("<?Q")
_SOCKETS = 4  # for each pair of workers; one socket is bound by one core
_TIMEOUT_S = 10.0


class TransferError(Exception):
    pass


class TcpSource:
    """Serves blocks to whoever names a grant that covers them."""

    def __init__(self, staging: Staging, listener: socket.socket) -> None:
        self.port: int = listener.getsockname()[1]
        self._staging, self._listener = staging, listener
        self._grants: dict[str, set[int]] = {}
        threading.Thread(target=self._accept, name="kv-accept", daemon=True).start()

    def grant(self, name: str, blocks: Iterable[int]) -> None:
        self._grants.setdefault(name, set()).update(blocks)

    def revoke(self, name: str) -> None:
        self._grants.pop(name, None)

    def close(self) -> None:
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), name="kv-send", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, TransferError):
            _tune(connection)
            buffer = None
            while True:
                name, blocks = self._next_request(connection)
                grant = self._grants.get(name)
                if grant is not None and grant.issuperset(blocks):
                    buffer = self._staging.host_buffer() if buffer is None else buffer
                    self._staging.read(blocks, buffer[: len(blocks)])
                    # A revoked block may have been reused during the copy.
                    if self._grants.get(name) is grant:
                        payload = as_bytes(buffer[: len(blocks)])
                        connection.sendall(_REPLY.pack(True, _checksum(payload)))
                        connection.sendall(payload)
                        continue
                connection.sendall(_REPLY.pack(False, 0))

    def _next_request(self, connection: socket.socket) -> tuple[str, Sequence[int]]:
        connection.settimeout(None)  # a link may be idle; keep-alive finds one that is dead
        magic, name_length, count = _REQUEST.unpack(_receive(connection, _REQUEST.size))
        connection.settimeout(_TIMEOUT_S)
        if magic != _MAGIC or not 0 < count <= self._staging.piece_blocks:
            raise TransferError("malformed request")
        name, *blocks = struct.unpack(f"<{name_length}s{count}I", _receive(connection, name_length + 4 * count))
        return name.decode(errors="replace"), blocks


class TcpLink:
    """Pulls blocks from one source."""

    def __init__(self, staging: Staging, host: str, port: int) -> None:
        self._staging, self._address = staging, (host, port)
        self._threads = ThreadPoolExecutor(_SOCKETS, thread_name_prefix="kv-receive")
        self._own = threading.local()
        self._connections: set[socket.socket] = set()
        self._closed = False

    def pull(self, grant: str, theirs: Sequence[int], ours: Sequence[int]) -> list[Future[int]]:
        """A future for each piece, which gives its bytes. A piece whose future is done writes nothing more."""
        size = self._staging.piece_blocks
        pieces = [slice(start, start + size) for start in range(0, len(theirs), size)]
        return [self._threads.submit(self._pull, grant, theirs[piece], ours[piece]) for piece in pieces]

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for connection in list(self._connections):
            _hang_up(connection)

    def _pull(self, grant: str, theirs: Sequence[int], ours: Sequence[int]) -> int:
        if not hasattr(self._own, "buffer"):
            self._own.buffer, self._own.connection = self._staging.host_buffer(), None
        host, name = self._own.buffer[: len(theirs)], grant.encode()
        payload = as_bytes(host)
        try:
            connection = self._own.connection or self._connect()
            header = _REQUEST.pack(_MAGIC, len(name), len(theirs))
            connection.sendall(header + name + struct.pack(f"<{len(theirs)}I", *theirs))
            granted, checksum = _REPLY.unpack(_receive(connection, _REPLY.size))
            if granted:
                _receive_into(connection, payload)
        except OSError as error:
            self._disconnect()
            raise TransferError(f"the connection failed: {error}") from None
        if not granted:
            raise TransferError("the lease is gone")
        if _checksum(payload) != checksum:
            self._disconnect()
            raise TransferError("a piece failed its checksum")
        self._staging.write(ours, host)
        return len(payload)

    def _connect(self) -> socket.socket:
        self._own.connection = connection = socket.create_connection(self._address, _TIMEOUT_S)
        self._connections.add(connection)
        _tune(connection)
        if self._closed:
            _hang_up(connection)
        return connection

    def _disconnect(self) -> None:
        if connection := self._own.connection:
            self._connections.discard(connection)
            connection.close()
            self._own.connection = None


def _checksum(payload: memoryview) -> int:
    digest = xxhash.xxh3_64()
    digest.update(payload)  # which lets other threads run
    return digest.intdigest()


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _hang_up(connection: socket.socket) -> None:
    """Unlike closing, this wakes a thread that waits on the socket."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    _receive_into(connection, memoryview(data))
    return data


def _receive_into(connection: socket.socket, view: memoryview) -> None:
    while view:
        if not (count := connection.recv_into(view)):
            raise ConnectionError("closed by the peer")
        view = view[count:]
