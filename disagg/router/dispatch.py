"""One request's life in the router: queue, attempt, tokens, resume. Plain Python, with no I/O or clock."""

import math
from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

import msgspec

from disagg.protocol.load import Load
from disagg.protocol.messages import Accepted, Message, Missing, Peer, Refused, Release, Start, Token, Tokens
from disagg.protocol.sampling import Job
from disagg.protocol.settings import RouterSettings
from disagg.router.costs import Chains, Demand, Situation
from disagg.router.placement import PATIENCE, Placement, Policy, can_serve, place
from disagg.router.scaling import Scaling
from disagg.router.targets import Targets
from disagg.router.views import WorkerView

MAX_FRUITLESS_ATTEMPTS = 3
_FIRST_OUTPUT_GUESS = 256.0
_REQUESTS_REMEMBERED = 500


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
    chains: Chains = field(default_factory=dict)
    leader: "Request | None" = None  # another choice from the same prompt, which has prefilled it
    order: int = 0
    output: list[int] = field(default_factory=list)
    attempts: int = 0
    fruitless_attempts: int = 0  # since the last token
    fruitful_attempt: int = 0  # the last that gave one
    placement: Placement | None = None  # of the live attempt
    started_at: float = 0.0
    decode_worker: str | None = None  # that gave the first token
    target: str | None = None
    failed_on: frozenset[str] = frozenset()
    was_passed: bool = False
    was_refused: bool = False
    was_accepted: bool = False
    servable_at: float = 0.0  # when a worker that could take it was last seen

    @property
    def attempt(self) -> str:
        return f"{self.id}/{self.attempts}"


class Observer(Protocol):
    def placed(self, placement: Placement, waited_s: float) -> None: ...

    def prefilled(self, placement: Placement, took_s: float) -> None: ...

    def resumed(self, request: Request, reason: str) -> None: ...


class Dispatcher:
    """Tokens are taken from a request's one live attempt alone, so its history cannot fork."""

    def __init__(
        self, settings: RouterSettings, send: Callable[[str, Message], None], observer: Observer, policy: Policy = place
    ) -> None:
        self.workers: dict[str, WorkerView] = {}
        self.queue: list[Request] = []  # in order of arrival
        self.targets: Targets | None = None  # once there has been a worker
        self.scaling = Scaling()
        self._live: dict[str, Request] = {}  # by attempt
        # Refused before and now being tried again: nothing passes it, or short prompts would starve a long one.
        self._barrier: Request | None = None
        self._counter = count(1)
        self._usual_output_tokens, self._replies = _FIRST_OUTPUT_GUESS, 1
        self._prompt_lengths: deque[int] = deque(maxlen=_REQUESTS_REMEMBERED)
        self._long_prompt_tokens = 0
        self._now = 0.0  # the latest that it was told
        self._settings, self._send, self._observer, self._policy = settings, send, observer, policy

    def submit(self, request: Request, now: float) -> None:
        request.order, self._now = next(self._counter), now
        self.scaling.on_offered()
        if request.leader:
            request.order, request.was_accepted = request.leader.order, True
        else:
            self._prompt_lengths.append(len(request.job.prompt))
        self._requeue(request, now)
        self._dispatch()

    def cancel(self, *requests: Request) -> None:
        """Forget them, in whatever state they are, any number of times."""
        for request in requests:
            if request.placement is not None:
                self._end_attempt(request, release=True)
                self._note_length(request)
            elif request in self.queue:
                self.queue.remove(request)
        self._dispatch()

    def add_worker(self, worker: WorkerView) -> None:
        self.workers[worker.id] = worker
        self._derive_targets()
        self._dispatch()

    def remove_worker(self, worker_id: str, now: float) -> None:
        del self.workers[worker_id]
        self._derive_targets()
        for attempt in self.attempts_on(worker_id):
            self._resume(self._live[attempt], "worker_lost", now)
        self._dispatch()

    def attempts_on(self, worker_id: str) -> list[str]:
        return [name for name, r in self._live.items() if r.placement and r.placement.decode.id == worker_id]

    def on_scrape(self, worker: WorkerView, load: Load | None, shown: list[str], now: float) -> None:
        """`shown` is what `worker.showing()` gave when the scrape began. One that failed has no load."""
        worker.full, self._now = False, now
        if load is not None:
            worker.on_scrape(load, shown, now)
        self._dispatch()

    def on_message(self, message: Message, now: float) -> bool:
        """Whether all of it had an effect."""
        effective, self._now = True, now
        match message:
            case Tokens():
                live, barrier = len(self._live), self._barrier
                for token in message.tokens:
                    request = self._live.get(token.attempt)
                    if request and token.position >= len(request.output):
                        self._on_token(request, token, now)
                    else:
                        effective = False
                if (live, barrier) == (len(self._live), self._barrier):
                    return effective  # nothing that waits has a better chance than before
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
        self._now, timeout_s = now, self._settings.no_worker_timeout
        for request in list(self.queue):
            if self._is_servable(request):
                request.servable_at = now
            elif now - request.servable_at > timeout_s:
                self.queue.remove(request)
                request.deliver(Failure(503, f"no decode worker has been ready for {timeout_s:.0f} s"))
        if lengths := sorted(self._prompt_lengths):
            self._long_prompt_tokens = lengths[len(lengths) * 9 // 10]
        if self.targets:
            self.scaling.on_tick(self.workers.values(), len(self._live), self._situation())
        self._dispatch()

    def _derive_targets(self) -> None:
        if infos := [worker.info for worker in self.workers.values()]:
            self.targets = Targets.derive(self._settings.ttft_target, self._settings.itl_target, infos)

    def _situation(self) -> Situation:
        assert self.targets is not None
        return Situation(
            self._settings.remote_prefill, self.targets, self._usual_output_tokens, self._long_prompt_tokens, self._now
        )

    def _is_servable(self, request: Request) -> bool:
        demand = self._demand(request)
        return any(can_serve(worker, demand) for worker in self.workers.values())

    def _dispatch(self) -> None:
        """In order of arrival, but one that will be late anyway lets those pass that need not be.

        Once it is overdue, or has been refused, the worker with the most room is kept for it.
        """
        if not self.queue or not self.workers:
            return
        index, all_busy, situation, workers = 0, False, self._situation(), list(self.workers.values())
        while index < len(self.queue) and self._barrier is None:
            request = self.queue[index]
            is_owed = request.was_refused or self._now - request.arrived_at > PATIENCE * situation.targets.ttft_s
            if is_owed or not (all_busy and request.was_passed):
                demand = self._demand(request)
                if placement := self._policy(workers, demand, situation):
                    self._start(self.queue.pop(index), demand, placement, situation.targets)
                    continue
                # If it waits for a worker that is gone, that is no reason to hold up the others.
                if able := [worker for worker in workers if can_serve(worker, demand)]:
                    if request.output or all(worker.full for worker in able):
                        return
                    if is_owed:
                        workers.remove(max(able, key=lambda worker: worker.room_tokens))
                        if not any(worker.role == "decode" for worker in workers):
                            return
                    all_busy = request.was_passed = True
            index += 1

    def _demand(self, request: Request) -> Demand:
        prompt, done, most = len(request.job.prompt), len(request.output), request.job.params.max_tokens or 0
        output_tokens = min(most - done, self._usual_output_tokens)
        waited_s = math.inf if done else self._now - request.arrived_at  # a stream that has begun yields to nothing
        return Demand(
            prompt + done,
            prompt + most,
            output_tokens,
            request.chains,
            waited_s,
            request.target,
            request.failed_on,
            request.leader.decode_worker if request.leader and not request.attempts else None,
        )

    def _start(self, request: Request, demand: Demand, placement: Placement, targets: Targets) -> None:
        if not request.attempts:
            self.scaling.on_placed(demand, placement)
        request.attempts += 1
        request.placement, request.started_at = placement, self._now
        self._live[request.attempt] = request
        self._barrier = request if request.was_refused else None
        for worker, claim in placement.claims(demand):
            worker.claim(request.attempt, claim, self._now)
            worker.last_picked = next(self._counter)
        prefill = placement.prefill
        peer = Peer(prefill.id, prefill.host, prefill.info.control_port) if prefill else None
        job = msgspec.structs.replace(request.job, output=list(request.output))
        self._send(placement.decode.id, Start(request.attempt, job, peer, targets.itl_s))

    def _on_accepted(self, request: Request, now: float) -> None:
        assert request.placement is not None
        if self._barrier is request:
            self._barrier = None
        for worker in request.placement.workers:
            worker.on_accepted(request.attempt)
        if not request.was_accepted:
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
            self._observer.prefilled(placement, now - request.started_at)
            for worker in placement.workers:
                worker.on_prefilled(token.attempt)
            request.fruitless_attempts, request.fruitful_attempt = 0, request.attempts
            request.decode_worker = request.decode_worker or placement.decode.id
            request.target = placement.decode.target
        request.output.append(token.sample.token)
        if token.finish_reason:
            self._end_attempt(request, release=False)
            self._note_length(request)
        request.deliver(token)

    def _note_length(self, request: Request) -> None:
        if request.output:
            self._replies = min(self._replies + 1, _REQUESTS_REMEMBERED)
            self._usual_output_tokens += (len(request.output) - self._usual_output_tokens) / self._replies

    def _resume(self, request: Request, reason: str, now: float) -> None:
        assert request.placement is not None
        if reason == "engine_error":
            request.failed_on |= {worker.id for worker in request.placement.workers}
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
        for worker in placement.workers:
            worker.on_ended(request.attempt)
        if release and placement.decode.id in self.workers:
            self._send(placement.decode.id, Release(request.attempt))
