"""One completion or chat request, from its body to the last byte of its reply."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from disagg.protocol.card import ModelCard
from disagg.protocol.hashing import chain_root, extend_chain, hints
from disagg.protocol.messages import Origin, Token
from disagg.protocol.sampling import Job
from disagg.router.bodies import ChatBody, CompletionBody
from disagg.router.costs import Chains
from disagg.router.dispatch import Dispatcher, Failure, Request
from disagg.router.metrics import RouterMetrics
from disagg.router.replies import DONE, Piece, Reply, error_body, event
from disagg.text.stream import TextStream
from disagg.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

CLIENT_TIMEOUT_S = 30.0  # for a client to send its body, or to take what waits for it
_SURE_TO_FIT_BYTES = 16 * 1024  # in a connection's buffer, with no wait

_Body = CompletionBody | ChatBody


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status, self.body = status, error_body(status, message, param, code)


@dataclass(frozen=True)
class ServedModel:
    name: str
    card: ModelCard
    tokenizer: Tokenizer
    caches: frozenset[tuple[str, int]]  # each fingerprint and block size that workers have

    def prepare(self, kind: type[_Body], raw: bytes) -> tuple[_Body, Job, Chains]:
        """Slow for a long prompt, so it is run off the event loop."""
        body = kind.parse(raw)
        if body.model and body.model != self.name:
            message = f"The model {body.model!r} does not exist: this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")
        prompt = body.tokenize(self.tokenizer, self.card.max_model_len)
        params = body.sampling(self.card.max_model_len - len(prompt), body.logprob_count)
        job, chains = self.card.job(prompt, params, body.cache_salt), {}
        for fingerprint, block_size in self.caches:
            hashes: list[bytes] = []
            extend_chain(hashes, chain_root(fingerprint, job.cache_salt), prompt, block_size)
            chains[fingerprint, block_size] = hints(reversed(hashes))
        return body, job, chains


class Generation:
    """Nothing is sent before the first token, so until then a failure is an ordinary HTTP error."""

    def __init__(self, model: ServedModel, dispatcher: Dispatcher, metrics: RouterMetrics) -> None:
        self._model, self._dispatcher, self._metrics = model, dispatcher, metrics
        self._first_at = self._last_at = time.monotonic()
        self._said = 0  # tokens
        self._inbox: deque[Token | Failure] = deque()
        self._arrival: asyncio.Future[None] | None = None  # while it waits for one
        self._loop = asyncio.get_running_loop()
        self._origin: Origin | None = None
        self.outcome = "rejected"

    async def respond(
        self,
        http: web.Request,
        kind: type[_Body],
        shape: type[Reply],
        on_queued: Callable[[], None],
    ) -> web.StreamResponse:
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_S):
                raw = await http.read()
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {CLIENT_TIMEOUT_S:.0f} s") from None
        body, job, chains = await asyncio.to_thread(self._model.prepare, kind, raw)
        request = Request(f"{shape.id_prefix}-{secrets.token_hex(12)}", job, self._deliver, self._last_at, chains)
        reply = shape(request.id, self._model.name, body, job, self._model.tokenizer)
        text = TextStream(self._model.tokenizer, job)
        on_queued()
        self._dispatcher.submit(request, time.monotonic())
        self.outcome = "cancelled"  # unless it gets to an end
        try:
            pieces = await self._next_pieces(request, text)
            assert self._origin is not None and request.decode_worker is not None
            reply.cached_tokens = self._origin.cached_tokens
            headers = {"x-request-id": request.id, "x-disagg-decode": request.decode_worker}
            queue_s, handoff_s = request.started_at - request.arrived_at, self._origin.handoff_s
            times = {"queue": queue_s, "prefill": self._first_at - request.started_at - handoff_s, "handoff": handoff_s}
            headers["Server-Timing"] = ", ".join(f"{name};dur={1e3 * max(s, 0):.1f}" for name, s in times.items())
            if self._origin.prefill_worker:
                headers["x-disagg-prefill"] = self._origin.prefill_worker
            if body.stream:
                headers |= {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                return await self._stream(http, web.StreamResponse(headers=headers), request, text, reply, pieces)
            while not pieces[-1].finish_reason:
                pieces += await self._next_pieces(request, text)
            self.outcome = "finished"
            return web.Response(body=reply.whole(pieces), content_type="application/json", headers=headers)
        finally:
            self._dispatcher.cancel(request)
            if self._said:
                self._metrics.ended(len(job.prompt), self._said, self._met_targets(request))
            facts = self.outcome, len(job.prompt), len(request.output), time.monotonic() - request.arrived_at
            logger.info("%s: %d tokens in, %d out, %.2f s", *facts, extra={"request": request.id})

    async def _stream(
        self,
        http: web.Request,
        response: web.StreamResponse,
        request: Request,
        text: TextStream,
        reply: Reply,
        pieces: list[Piece],
    ) -> web.StreamResponse:
        try:
            await response.prepare(http)
            try:
                while not pieces[-1].finish_reason:
                    await _in_time(http, response.write, b"".join(map(reply.chunk, pieces)))
                    pieces = await self._next_pieces(request, text)
                self.outcome = "finished"
                ending = b"".join(map(reply.chunk, pieces)) + reply.ending()
            except ApiError as error:
                ending = event(error.body) + DONE
            await _in_time(http, response.write_eof, ending)
        except ConnectionError:
            pass  # the client has left
        return response

    def _met_targets(self, request: Request) -> bool | None:
        if self.outcome != "finished" or (targets := self._dispatcher.targets) is None:
            return None
        on_time = self._first_at - request.arrived_at <= targets.ttft_s
        return on_time and self._last_at - self._first_at <= targets.itl_s * (self._said - 1)

    def _deliver(self, item: Token | Failure) -> None:
        self._inbox.append(item)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def _next_pieces(self, request: Request, text: TextStream) -> list[Piece]:
        """All the tokens that have come, and at least one."""
        if not self._inbox:
            self._arrival = self._loop.create_future()
            await self._arrival
        if isinstance(failure := self._inbox[0], Failure):
            self.outcome = "failed"
            raise ApiError(failure.status, failure.message)
        pieces, now = [], time.monotonic()
        while self._inbox and isinstance(token := self._inbox[0], Token):
            self._inbox.popleft()
            (self._metrics.inter_token if token.position else self._metrics.first_token).observe(now - self._last_at)
            self._last_at, self._origin = now, self._origin or token.origin
            said, finish_reason = text.push(token.sample.token, token.finish_reason)
            pieces.append(Piece(token.sample, said, finish_reason))
            if finish_reason:
                self._dispatcher.cancel(request)  # after a stop string, the worker does not know yet
                break
        if not self._said:
            self._first_at = now
        self._said += len(pieces)
        return pieces


async def _in_time(http: web.Request, write: Callable[[bytes], Awaitable[None]], data: bytes) -> None:
    """Hang up on a client that has stopped reading. Only a write that might wait pays for a timer."""
    transport = http.transport
    if transport is None or transport.get_write_buffer_size() + len(data) < _SURE_TO_FIT_BYTES:
        return await write(data)
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_S):
            return await write(data)
    except TimeoutError:
        transport.abort()
        raise ConnectionError from None
