"""One completion or chat request, from its body to the last byte of its reply."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from disagg.protocol.errors import InvalidRequest
from disagg.router.bodies import ChatBody, CompletionBody
from disagg.router.choices import Choices
from disagg.router.errors import ApiError
from disagg.router.metrics import RouterMetrics
from disagg.router.model import ServedModel
from disagg.router.replies import DONE, Piece, Reply, event
from disagg.router.scheduling.dispatch import Dispatcher
from disagg.text.trial import Trials

logger = logging.getLogger(__name__)

CLIENT_TIMEOUT_S = 30.0  # for a client to send its body, or to take what waits for it
_SURE_TO_FIT_BYTES = 16 * 1024  # in a connection's buffer, with no wait
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def read_body(http: web.Request) -> bytes:
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_S):
            return await http.read()
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {CLIENT_TIMEOUT_S:.0f} s") from None


class Generation:
    """Nothing is sent before the first token, so until then a failure is an ordinary HTTP error."""

    def __init__(self, model: ServedModel, trials: Trials, dispatcher: Dispatcher, metrics: RouterMetrics) -> None:
        self._model, self._trials, self._dispatcher, self._metrics = model, trials, dispatcher, metrics
        self._arrived_at = time.monotonic()
        self.outcome = "rejected"

    async def respond(
        self, http: web.Request, kind: type[CompletionBody | ChatBody], on_queued: Callable[[], None]
    ) -> web.StreamResponse:
        order = await asyncio.to_thread(self._model.prepare, kind, await read_body(http))
        if order.grammar and (problem := await self._trials.problem(order.grammar.text)):
            raise InvalidRequest(f"{order.grammar_field} cannot be used: {problem}", order.grammar_field)
        body, reply = order.body, Reply(self._model.name, order, self._model.tokenizer)
        choices = Choices(order, reply, self._model.tokenizer, self._dispatcher, self._metrics, self._arrived_at)
        on_queued()
        self.outcome = "cancelled"  # unless it gets to an end
        try:
            choices.start()
            await choices.arrival()
            pieces = choices.take()
            headers = {"x-request-id": reply.id} | choices.headers
            if body.stream:
                response = web.StreamResponse(headers=headers | _STREAM_HEADERS)
                stream = self._stream(http, response, choices, reply, pieces, is_heavy=body.prompt_top is not None)
                return await asyncio.create_task(stream)  # so that a token does not wake each middleware's frame
            while choices.unfinished:
                await choices.arrival()
                pieces += choices.take()
            is_heavy = body.prompt_top is not None or body.top is not None
            content = await asyncio.to_thread(reply.whole, pieces) if is_heavy else reply.whole(pieces)
            self.outcome = "finished"
            return web.Response(body=content, content_type="application/json", headers=headers)
        except ApiError:
            self.outcome = "failed"
            raise
        finally:
            choices.cancel()
            if tokens := choices.tokens:
                self._metrics.ended(reply.prompt_tokens, tokens, choices.met_targets())
            facts = self.outcome, reply.prompt_tokens, tokens, time.monotonic() - self._arrived_at
            logger.info("%s: %d tokens in, %d out, %.2f s", *facts, extra={"request": reply.id})

    async def _stream(
        self,
        http: web.Request,
        response: web.StreamResponse,
        choices: Choices,
        reply: Reply,
        pieces: list[Piece],
        is_heavy: bool,
    ) -> web.StreamResponse:
        """`is_heavy`: an event may hold a whole prompt's logprobs, and so is made off the event loop."""
        try:
            await response.prepare(http)
            data = reply.opening()
            try:
                while True:
                    events = map(reply.chunk, pieces)
                    data += await asyncio.to_thread(b"".join, events) if is_heavy else b"".join(events)
                    if not choices.unfinished:
                        break
                    await _in_time(http, response.write, data)
                    await choices.arrival()
                    data, pieces = b"", choices.take()
                self.outcome, data = "finished", data + reply.ending()
            except ApiError as error:
                self.outcome, data = "failed", event(error.body) + DONE
            await _in_time(http, response.write_eof, data)
        except ConnectionError:
            pass  # the client has left
        return response


def _in_time(http: web.Request, write: Callable[[bytes], Awaitable[None]], data: bytes) -> Awaitable[None]:
    """Hang up on a client that has stopped reading. Only a write that might wait pays for a timer."""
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
