"""A request's sequences in the dispatcher's hands, and their tokens as they come."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from disagg.protocol.messages import Origin, Token
from disagg.router.errors import ApiError
from disagg.router.metrics import RouterMetrics
from disagg.router.model import Order
from disagg.router.replies import Piece, Reply
from disagg.router.scheduling.dispatch import Dispatcher, Failure, RoutedRequest
from disagg.text.stream import TextStream
from disagg.text.tokenizer import Tokenizer


@dataclass(slots=True, eq=False)
class _Choice:
    index: int
    text: TextStream
    request: RoutedRequest = field(init=False)
    said: int = 0  # tokens
    first_at: float = 0.0
    last_at: float = 0.0
    has_ended: bool = False


class Choices:
    """A prompt's first choice is placed as any request is. Its others start once it has a token, on its blocks."""

    def __init__(
        self,
        order: Order,
        reply: Reply,
        tokenizer: Tokenizer,
        dispatcher: Dispatcher,
        metrics: RouterMetrics,
        arrived_at: float,
    ) -> None:
        self._order, self._reply, self._tokenizer = order, reply, tokenizer
        self._dispatcher, self._metrics, self._arrived_at = dispatcher, metrics, arrived_at
        self._started: list[_Choice] = []
        self._inbox: deque[tuple[_Choice, Token | Failure]] = deque()
        self._arrival: asyncio.Future[None] | None = None  # while it waits for one
        self._loop = asyncio.get_running_loop()
        self.unfinished = len(order.prompts) * order.body.n
        self.headers: dict[str, str] = {}  # about the first token of all

    @property
    def tokens(self) -> int:
        return sum(choice.said for choice in self._started)

    def start(self) -> None:
        for index in range(0, self.unfinished, self._order.body.n):
            self._start(index, None)

    def cancel(self) -> None:
        self._dispatcher.cancel(*(choice.request for choice in self._started))

    def met_targets(self) -> bool | None:
        if self.unfinished or (targets := self._dispatcher.targets) is None:
            return None
        on_time = min(choice.first_at for choice in self._started) - self._arrived_at <= targets.ttft_s
        return on_time and all(c.last_at - c.first_at <= targets.itl_s * (c.said - 1) for c in self._started)

    def arrival(self) -> asyncio.Future[None]:
        """Done when there is something to `take`. A bare future, since a coroutine for each token would show."""
        self._arrival = self._loop.create_future()
        if self._inbox:
            self._arrival.set_result(None)
        return self._arrival

    def take(self) -> list[Piece]:
        """All the tokens that have come."""
        pieces: list[Piece] = []
        inbox, now = self._inbox, time.monotonic()
        while inbox:
            choice, token = item = inbox.popleft()
            if choice.has_ended:
                continue
            if isinstance(token, Failure):
                if not pieces:
                    raise ApiError(token.status, token.message)
                inbox.appendleft(item)
                break
            if choice.said:
                self._metrics.inter_token.observe(now - choice.last_at)
            else:
                self._on_first_token(choice, token, now)
            choice.said, choice.last_at = choice.said + 1, now
            said, finish_reason = choice.text.push(token.sample.token, token.finish_reason)
            pieces.append(Piece(choice.index, token.sample, said, finish_reason))
            if finish_reason:
                choice.has_ended, self.unfinished = True, self.unfinished - 1
                self._dispatcher.cancel(choice.request)  # after a stop string, the worker does not know yet
        return pieces

    def _start(self, index: int, first_choice: RoutedRequest | None) -> None:
        prompt, number = self._order.prompts[index // self._order.body.n], index % self._order.body.n
        job = replace(prompt.job, choice=number, prompt_logprobs=None) if first_choice else prompt.job
        choice = _Choice(index, TextStream(self._tokenizer, job, with_markers=self._order.is_parsed))
        name = f"{self._reply.id}-{index}" if index else self._reply.id
        choice.request = RoutedRequest(
            name, job, partial(self._deliver, choice), self._arrived_at, prompt.chains, first_choice
        )
        self._started.append(choice)
        self._dispatcher.submit(choice.request, time.monotonic())

    def _deliver(self, choice: _Choice, item: Token | Failure) -> None:
        self._inbox.append((choice, item))
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _on_first_token(self, choice: _Choice, token: Token, now: float) -> None:
        assert token.origin is not None
        choice.first_at, n = now, self._order.body.n
        if not self.headers:
            self._metrics.first_token.observe(now - self._arrived_at)
            self.headers = _describe(choice.request, token.origin, now)
        if choice.request.first_choice is None:
            self._reply.on_prefilled(choice.index // n, token.origin.cached_tokens, token.sample.prompt_logprobs)
            for index in range(choice.index + 1, choice.index + n):
                self._start(index, choice.request)


def _describe(request: RoutedRequest, origin: Origin, now: float) -> dict[str, str]:
    assert request.decode_worker is not None
    queue_s, prefill_s = request.started_at - request.arrived_at, now - request.started_at - origin.handoff_s
    times = {"queue": queue_s, "prefill": prefill_s, "handoff": origin.handoff_s}
    timing = ", ".join(f"{name};dur={1e3 * max(seconds, 0):.1f}" for name, seconds in times.items())
    remote = {"x-disagg-prefill": origin.prefill_worker} if origin.prefill_worker else {}
    return {"x-disagg-decode": request.decode_worker, **remote, "Server-Timing": timing}
