"""One request's life in the router: queue, attempt, tokens, resume. Plain Python, with no I/O or clock."""

from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

import msgspec

from disagg.protocol.load import Load
from disagg.protocol.messages import Accepted, Message, Missing, Peer, Refused, Release, Start, Token, Tokens
from disagg.protocol.sampling import Job
from disagg.router.placement import Demand, Placement, WorkerView, can_serve, place

MAX_FRUITLESS_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    message: str


@dataclass(slots=True, eq=False)
class Request:
    id: str
    job: Job
    deliver: Callable[[Token | Failure], None]  # gets each position once, in order
    arrived_at: float
    order: int = 0
    output: list[int] = field(default_factory=list)
    attempts: int = 0
    fruitless_attempts: int = 0  # since the last token
    fruitful_attempt: int = 0  # the last that gave one
    placement: Placement | None = None  # of the live attempt
    decode_worker: str | None = None  # that gave the first token
    fingerprint: str | None = None
    failed_on: frozenset[str] = frozenset()
    was_refused: bool = False
    was_accepted: bool = False
    servable_at: float = 0.0  # when a worker that could take it was last seen

    @property
    def attempt(self) -> str:
        return f"{self.id}/{self.attempts}"

    @property
    def demand(self) -> Demand:
        prompt = len(self.job.prompt)
        return Demand(
            prompt + len(self.output), prompt + (self.job.params.max_tokens or 0), self.fingerprint, self.failed_on
        )


class Observer(Protocol):
    def placed(self, placement: Placement, waited_s: float) -> None: ...

    def resumed(self, request: Request, reason: str) -> None: ...


class Dispatcher:
    """Tokens are taken from a request's one live attempt alone, so its history cannot fork."""

    def __init__(
        self, remote_prefill: str, no_worker_timeout_s: float, send: Callable[[str, Message], None], observer: Observer
    ) -> None:
        self.workers: dict[str, WorkerView] = {}
        self.queue: list[Request] = []  # in order of arrival
        self._live: dict[str, Request] = {}  # by attempt
        # Refused before and now being tried again: nothing passes it, or short prompts would starve a long one.
        self._barrier: Request | None = None
        self._counter = count(1)
        self._no_worker_timeout_s = no_worker_timeout_s
        self._remote_prefill, self._send, self._observer = remote_prefill, send, observer

    def submit(self, request: Request) -> None:
        request.order, request.servable_at = next(self._counter), request.arrived_at
        self.queue.append(request)
        self._dispatch()

    def cancel(self, request: Request) -> None:
        """Forget it, in whatever state it is, any number of times."""
        if request.placement is not None:
            self._end_attempt(request, release=True)
        elif request in self.queue:
            self.queue.remove(request)
        self._dispatch()

    def add_worker(self, worker: WorkerView) -> None:
        self.workers[worker.info.id] = worker
        self._dispatch()

    def remove_worker(self, worker_id: str, now: float) -> None:
        del self.workers[worker_id]
        for attempt in self.attempts_on(worker_id):
            self._resume(self._live[attempt], "worker_lost", now)
        self._dispatch()

    def attempts_on(self, worker_id: str) -> list[str]:
        return [name for name, r in self._live.items() if r.placement and r.placement.decode.info.id == worker_id]

    def on_scrape(self, worker: WorkerView, load: Load, sent_before: list[str]) -> None:
        """`sent_before` are the attempts that were sent before the scrape began, and so show in it."""
        worker.load, worker.full = load, False
        for attempt in sent_before:
            worker.unseen.pop(attempt, None)
        self._dispatch()

    def on_message(self, message: Message, now: float) -> bool:
        """Whether all of it had an effect."""
        effective = True
        match message:
            case Tokens():
                for token in message.tokens:
                    request = self._live.get(token.attempt)
                    if request and token.position >= len(request.output):
                        self._on_token(request, token, now)
                    else:
                        effective = False
            case Accepted() if request := self._live.get(message.attempt):
                self._on_accepted(request, now)
            case Refused() if (request := self._live.get(message.attempt)) and request.placement:
                worker = request.placement.decode
                self._end_attempt(request, release=False)
                worker.full = request.was_refused = True
                self._requeue(request, now)
            case Missing():
                for attempt in message.attempts:
                    if request := self._live.get(attempt):
                        self._resume(request, "attempt_missing", now)
            case _:
                return False
        self._dispatch()
        return effective

    def fail_all(self, failure: Failure) -> None:
        requests, self.queue = [*self._live.values(), *self.queue], []
        for request in requests:
            self.cancel(request)
            request.deliver(failure)

    def on_tick(self, now: float) -> None:
        for request in list(self.queue):
            if self._is_servable(request):
                request.servable_at = now
            elif now - request.servable_at > self._no_worker_timeout_s:
                self.queue.remove(request)
                request.deliver(Failure(503, f"no decode worker has been ready for {self._no_worker_timeout_s:.0f} s"))
        self._dispatch()

    def _is_servable(self, request: Request) -> bool:
        return any(can_serve(worker, request.demand) for worker in self.workers.values())

    def _dispatch(self) -> None:
        index = 0
        while index < len(self.queue) and self._barrier is None and self.workers:
            request = self.queue[index]
            if placement := place(self.workers.values(), request.demand, self._remote_prefill):
                self._start(self.queue.pop(index), placement)
            elif self._is_servable(request):
                return
            else:  # it waits for a worker that is gone, which is no reason to hold up the others
                index += 1

    def _start(self, request: Request, placement: Placement) -> None:
        request.attempts += 1
        request.placement = placement
        self._live[request.attempt] = request
        self._barrier = request if request.was_refused else None
        decode, prefill = placement.decode, placement.prefill
        computer = prefill or decode
        decode.unseen[request.attempt] = 0
        computer.unseen[request.attempt] = request.demand.known_tokens
        decode.last_picked = computer.last_picked = next(self._counter)
        peer = Peer(prefill.info.id, prefill.host, prefill.info.control_port) if prefill else None
        job = msgspec.structs.replace(request.job, output=list(request.output))
        self._send(decode.info.id, Start(request.attempt, job, peer))

    def _on_accepted(self, request: Request, now: float) -> None:
        if self._barrier is request:
            self._barrier = None
        if not request.was_accepted and request.placement:
            request.was_accepted = True
            self._observer.placed(request.placement, now - request.arrived_at)

    def _on_token(self, request: Request, token: Token, now: float) -> None:
        if token.position > len(request.output):
            self._resume(request, "gap", now)
            return
        if token.finish_reason == "error":
            self._resume(request, "engine_error", now)
            return
        if token.origin is not None and (placement := request.placement):
            self._on_accepted(request, now)
            if token.attempt in (unseen := (placement.prefill or placement.decode).unseen):
                unseen[token.attempt] = 0
            request.fruitless_attempts, request.fruitful_attempt = 0, request.attempts
            request.decode_worker = request.decode_worker or placement.decode.info.id
            request.fingerprint = placement.decode.info.identity.fingerprint
        request.output.append(token.sample.token)
        if token.finish_reason:
            self._end_attempt(request, release=False)
        request.deliver(token)

    def _resume(self, request: Request, reason: str, now: float) -> None:
        assert request.placement is not None
        if reason == "engine_error":
            workers = request.placement.decode, request.placement.prefill
            request.failed_on |= {worker.info.id for worker in workers if worker}
        self._end_attempt(request, release=True)
        request.fruitless_attempts += request.attempts != request.fruitful_attempt
        if request.fruitless_attempts > MAX_FRUITLESS_ATTEMPTS:
            request.deliver(
                Failure(500, f"the request failed on {request.fruitless_attempts} tries in a row: {reason}")
            )
        else:
            self._observer.resumed(request, reason)
            self._requeue(request, now)

    def _requeue(self, request: Request, now: float) -> None:
        request.servable_at = now
        insort(self.queue, request, key=lambda queued: queued.order)

    def _end_attempt(self, request: Request, release: bool) -> None:
        placement, request.placement = request.placement, None
        assert placement is not None
        del self._live[request.attempt]
        if self._barrier is request:
            self._barrier = None
        placement.decode.full = False
        for worker in filter(None, (placement.decode, placement.prefill)):
            worker.unseen.pop(request.attempt, None)
        if release and placement.decode.info.id in self.workers:
            self._send(placement.decode.info.id, Release(request.attempt))
