"""The HTTP response of a streamed reply: its headers, its keep-alives, and a client that stops reading."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from aiohttp import web

CLIENT_TIMEOUT_S = 30.0  # the connection of a client that has not read for this long is closed
_SURE_TO_FIT_BYTES = 16 * 1024  # a connection's buffer takes this much without making the writer wait
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream:
    """A response of server-sent events. Its methods raise `ConnectionError` if the client has left."""

    def __init__(self, http: web.Request, reply_id: str, silent_since: float) -> None:
        self.response = web.StreamResponse(headers={"x-request-id": reply_id} | _STREAM_HEADERS)
        self.is_open = False  # once it is open, an error can no longer have its own status code
        self._http, self._silent_since = http, silent_since

    async def open(self, headers: Mapping[str, str]) -> None:
        """Send the headers, unless a keep-alive has already opened the stream without these."""
        if not self.is_open:
            self.is_open = True
            self.response.headers.update(headers)
            await self.response.prepare(self._http)

    def write(self, data: bytes) -> Awaitable[None]:
        self._silent_since = time.monotonic()
        return _in_time(self._http, self.response.write, data)

    def close(self, data: bytes) -> Awaitable[None]:
        return _in_time(self._http, self.response.write_eof, data)

    @contextmanager
    def kept_alive(self, keep_alive: bytes, interval_s: float) -> Iterator[None]:
        """Send `keep_alive` whenever nothing has been written for `interval_s`, unless that is 0."""
        task = asyncio.create_task(self._keep_alive(keep_alive, interval_s)) if interval_s else None
        try:
            yield
        finally:
            if task:
                task.cancel()

    async def _keep_alive(self, keep_alive: bytes, interval_s: float) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(self._silent_since + interval_s - time.monotonic())
                if time.monotonic() >= self._silent_since + interval_s:
                    await self.open({})
                    await self.write(keep_alive)


def _in_time(http: web.Request, write: Callable[[bytes], Awaitable[None]], data: bytes) -> Awaitable[None]:
    """Write, but hang up on a client that has stopped reading. Only a write that might wait pays for a timer."""
    transport = http.transport
    if transport is None or transport.get_write_buffer_size() + len(data) < _SURE_TO_FIT_BYTES:
        return write(data)
    return _or_hang_up(transport, write, data)


async def _or_hang_up(transport: asyncio.Transport, write: Callable[[bytes], Awaitable[None]], data: bytes) -> None:
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_S):
            return await write(data)
    except TimeoutError:
        transport.abort()
        raise ConnectionError from None
