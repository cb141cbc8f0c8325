"""One request to generate, in any dialect, from its body to the last byte of its reply."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from disagg.config.errors import InvalidRequest
from disagg.router.api.body import read_body
from disagg.router.api.dialect import OWNER, ParsedRequest, Renderer, RequestParser, StatefulParser
from disagg.router.api.event_stream import EventStream
from disagg.router.choices import Choices
from disagg.router.errors import ApiError
from disagg.router.events import Delta
from disagg.router.metrics import RouterMetrics
from disagg.router.model import PreparedRequest, ServedModel
from disagg.router.scheduling.dispatch import Dispatcher
from disagg.text.trial import GrammarTrials

logger = logging.getLogger(__name__)


class Generation:
    """Answers one request.

    Nothing is sent before the first token or keep-alive, so an earlier failure is an ordinary HTTP error.
    """

    def __init__(
        self,
        model: ServedModel,
        trials: GrammarTrials,
        dispatcher: Dispatcher,
        metrics: RouterMetrics,
        keep_alive: tuple[bytes, float],  # what a silent stream sends, and after how many seconds
    ) -> None:
        self._model, self._trials, self._dispatcher, self._metrics = model, trials, dispatcher, metrics
        self._keep_alive, self._arrived_at = keep_alive, time.monotonic()
        self.outcome = "rejected"

    async def respond(
        self, http: web.Request, parser: RequestParser | StatefulParser, on_queued: Callable[[], None]
    ) -> web.StreamResponse:
        prepared, renderer = await self._prepare(http, parser)
        if prepared.grammar and (problem := await self._trials.problem(prepared.grammar.text)):
            raise InvalidRequest(f"{prepared.grammar_field} cannot be used: {problem}", prepared.grammar_field)
        choices = Choices(prepared, renderer.id, self._dispatcher, self._metrics, self._arrived_at)
        request, is_heavy = prepared.request, prepared.request.prompt_logprobs is not None
        on_queued()
        self.outcome = "cancelled"  # unless it gets to an end
        try:
            choices.start()
            if request.stream:
                # In a task of its own, the stream does not wake each middleware's frame for every token.
                return await asyncio.create_task(self._stream(http, choices, renderer, is_heavy))
            deltas: list[Delta] = []
            while choices.unfinished:
                await choices.arrival()
                deltas += choices.take()
            is_heavy = is_heavy or request.params.logprobs is not None
            whole = await asyncio.to_thread(renderer.whole, deltas) if is_heavy else renderer.whole(deltas)
            content = await _settled(whole)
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

    async def _prepare(
        self, http: web.Request, parser: RequestParser | StatefulParser
    ) -> tuple[PreparedRequest, Renderer]:
        def prepare(parsed: ParsedRequest) -> tuple[PreparedRequest, Renderer]:
            request, make_renderer = parsed
            prepared = self._model.prepare(request)
            return prepared, make_renderer(prepared)

        raw = await read_body(http)
        if isinstance(parser, StatefulParser):
            return await asyncio.to_thread(prepare, await parser.parse(raw, http[OWNER]))
        return await asyncio.to_thread(lambda: prepare(parser(raw)))

    async def _stream(
        self, http: web.Request, choices: Choices, renderer: Renderer, is_heavy: bool
    ) -> web.StreamResponse:
        """Send each token as it comes. With `is_heavy`, chunks hold many logprobs and are made off the event loop."""
        stream = EventStream(http, renderer.id, self._arrived_at)
        with suppress(ConnectionError):  # the client has left
            try:
                with stream.kept_alive(*self._keep_alive):
                    while choices.unfinished:
                        await choices.arrival()
                        chunks = map(renderer.chunk, choices.take())
                        data = await asyncio.to_thread(b"".join, chunks) if is_heavy else b"".join(chunks)
                        if not stream.is_open:
                            await stream.open(choices.headers)
                        if data and choices.unfinished:
                            await stream.write(data)
                self.outcome, data = "finished", data + await _settled(renderer.ending(None))
            except ApiError as error:
                if not stream.is_open:
                    raise
                self.outcome, data = "failed", await _settled(renderer.ending(error))
            await stream.close(data)
        return stream.response


async def _settled(data: bytes | Awaitable[bytes]) -> bytes:
    return data if isinstance(data, bytes) else await data
