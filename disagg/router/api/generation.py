"""One request to generate, in any dialect, from its body to the last byte of its reply."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from disagg.config.errors import InvalidRequest
from disagg.router.api.body import read_body
from disagg.router.api.dialect import Renderer, RequestParser
from disagg.router.choices import Choices
from disagg.router.errors import ApiError
from disagg.router.events import Delta
from disagg.router.metrics import RouterMetrics
from disagg.router.model import PreparedRequest, ServedModel
from disagg.router.scheduling.dispatch import Dispatcher
from disagg.text.trial import GrammarTrials

logger = logging.getLogger(__name__)

CLIENT_TIMEOUT_S = 30.0  # the connection of a client that has not read for this long is closed
_SURE_TO_FIT_BYTES = 16 * 1024  # a connection's buffer takes this much without making the writer wait
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Generation:
    """Answers one request. Nothing is sent before the first token, so an earlier failure is an ordinary HTTP error."""

    def __init__(
        self, model: ServedModel, trials: GrammarTrials, dispatcher: Dispatcher, metrics: RouterMetrics
    ) -> None:
        self._model, self._trials, self._dispatcher, self._metrics = model, trials, dispatcher, metrics
        self._arrived_at = time.monotonic()
        self.outcome = "rejected"

    async def respond(
        self, http: web.Request, parse: RequestParser, on_queued: Callable[[], None]
    ) -> web.StreamResponse:
        prepared, renderer = await asyncio.to_thread(self._prepare, parse, await read_body(http))
        if prepared.grammar and (problem := await self._trials.problem(prepared.grammar.text)):
            raise InvalidRequest(f"{prepared.grammar_field} cannot be used: {problem}", prepared.grammar_field)
        choices = Choices(prepared, renderer.id, self._dispatcher, self._metrics, self._arrived_at)
        request, is_heavy = prepared.request, prepared.request.prompt_logprobs is not None
        on_queued()
        self.outcome = "cancelled"  # unless it gets to an end
        try:
            choices.start()
            await choices.arrival()
            deltas = choices.take()
            if request.stream:
                # In a task of its own, the stream does not wake each middleware's frame for every token.
                return await asyncio.create_task(self._stream(http, choices, renderer, deltas, is_heavy))
            while choices.unfinished:
                await choices.arrival()
                deltas += choices.take()
            is_heavy = is_heavy or request.params.logprobs is not None
            content = await asyncio.to_thread(renderer.whole, deltas) if is_heavy else renderer.whole(deltas)
            self.outcome = "finished"
            return web.Response(body=content, content_type="application/json", headers=choices.headers)
        except ApiError:
            self.outcome = "failed"
            raise
        finally:
            choices.cancel()
            if (usage := choices.usage).output_tokens:
                self._metrics.ended(usage.prompt_tokens, usage.output_tokens, choices.met_targets())
            facts = self.outcome, usage.prompt_tokens, usage.output_tokens, time.monotonic() - self._arrived_at
            logger.info("%s: %d tokens in, %d out, %.2f s", *facts, extra={"request": renderer.id})

    def _prepare(self, parse: RequestParser, raw: bytes) -> tuple[PreparedRequest, Renderer]:
        request, make_renderer = parse(raw)
        prepared = self._model.prepare(request)
        return prepared, make_renderer(prepared)

    async def _stream(
        self, http: web.Request, choices: Choices, renderer: Renderer, deltas: list[Delta], is_heavy: bool
    ) -> web.StreamResponse:
        """Send each token as it comes. With `is_heavy`, chunks hold many logprobs and are made off the event loop."""
        response = web.StreamResponse(headers=choices.headers | _STREAM_HEADERS)
        with suppress(ConnectionError):  # the client has left
            await response.prepare(http)
            try:
                while True:
                    chunks = map(renderer.chunk, deltas)
                    data = await asyncio.to_thread(b"".join, chunks) if is_heavy else b"".join(chunks)
                    if not choices.unfinished:
                        break
                    await _in_time(http, response.write, data)
                    await choices.arrival()
                    deltas = choices.take()
                self.outcome, data = "finished", data + renderer.ending(None)
            except ApiError as error:
                self.outcome, data = "failed", renderer.ending(error)
            await _in_time(http, response.write_eof, data)
        return response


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
