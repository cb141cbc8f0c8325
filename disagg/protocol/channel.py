"""Control sockets. Sending never waits: what cannot be queued is dropped, and heartbeats repair the loss."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import msgspec
import zmq
from zmq.utils.monitor import parse_monitor_message

from disagg.protocol.errors import DisaggError
from disagg.protocol.listen import authority
from disagg.protocol.messages import Message, decode, encode

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 64 * 2**20
_QUEUED_MESSAGES = 16384
_READS_AT_ONCE = 64


class _Socket:
    """A ZeroMQ socket that the event loop reads. Plain callbacks cost a fifth of `zmq.asyncio`'s futures."""

    def __init__(self, socket: zmq.Socket[bytes], on_frames: Callable[[list[bytes]], None]) -> None:
        self.raw = socket
        self._on_frames = on_frames
        self._loop = asyncio.get_running_loop()
        self._fd = socket.fileno()
        self._loop.add_reader(self._fd, self._read)
        self._loop.call_soon(self._read)

    def send(self, frames: list[bytes]) -> None:
        if self.raw.closed:
            return
        with suppress(zmq.Again):
            self.raw.send_multipart(frames, zmq.DONTWAIT)
        # The descriptor is edge-triggered, and a send may swallow the edge of a message that has just come.
        self._loop.call_soon(self._read)

    def close(self) -> None:
        if not self.raw.closed:
            self._loop.remove_reader(self._fd)
            self.raw.close(linger=0)

    def _read(self) -> None:
        for _ in range(_READS_AT_ONCE):
            if self.raw.closed or not cast(int, self.raw.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
                return
            try:
                self._on_frames(self.raw.recv_multipart(zmq.DONTWAIT))
            except msgspec.DecodeError as error:
                logger.warning("dropped a malformed control message: %s", error)
            except Exception:
                logger.exception("a control message could not be handled")
        self._loop.call_soon(self._read)


def _open(kind: int, host: str) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.ipv6 = ":" in host
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.hwm = _QUEUED_MESSAGES
    socket.linger = 0
    return socket


class Listener:
    """A worker's end: any number of callers, each known by an opaque address."""

    def __init__(self, host: str, port: int, on_message: Callable[[bytes, Message], None]) -> None:
        raw = _open(zmq.ROUTER, host)
        try:
            raw.bind(f"tcp://{authority(host, port)}")
        except zmq.ZMQError as error:
            raw.close()
            raise DisaggError(f"cannot listen on {authority(host, port)} ({error}): change --control-port") from None
        self.port = int(raw.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._socket = _Socket(raw, lambda frames: on_message(frames[0], decode(frames[-1])))

    def send(self, caller: bytes, message: Message) -> None:
        self._socket.send([caller, encode(message)])

    def close(self) -> None:
        self._socket.close()


class Caller:
    """The end that dials one worker. `on_lost` fires when the connection breaks or cannot be made."""

    def __init__(
        self, host: str, port: int, on_message: Callable[[Message], None], on_lost: Callable[[], None]
    ) -> None:
        raw = _open(zmq.DEALER, host)
        lost = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._monitor = _Socket(
            raw.get_monitor_socket(lost),
            lambda frames: on_lost() if parse_monitor_message(frames)["event"] & lost else None,
        )
        raw.connect(f"tcp://{authority(host, port)}")
        self._socket = _Socket(raw, lambda frames: on_message(decode(frames[-1])))

    def send(self, message: Message) -> None:
        self._socket.send([encode(message)])

    def close(self) -> None:
        if not self._socket.raw.closed:
            self._socket.raw.disable_monitor()
        self._monitor.close()
        self._socket.close()
