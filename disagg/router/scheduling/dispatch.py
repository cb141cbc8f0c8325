"""The router's queue, and each request's life after it: an attempt, its tokens, and a resume if the attempt fails."""

import math
from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

import msgspec

from disagg.config.settings import RouterSettings
from disagg.protocol.load import Load
from disagg.protocol.messages import Accepted, Message, Missing, Peer, Refused, Release, Start, Token, Tokens
from disagg.protocol.sampling import Job
from disagg.router.cluster.prefixes import HashChains
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.filters import PATIENCE, can_decode
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures
from disagg.router.scheduling.placement import Placement, Policy, place
from disagg.router.scheduling.scaling import Scaling
from disagg.router.scheduling.targets import Targets

MAX_FRUITLESS_ATTEMPTS = 3
_FIRST_OUTPUT_GUESS = 256.0
_REQUESTS_REMEMBERED = 500


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    message: str


@dataclass(slots=True, eq=False)
class RoutedRequest:
    """One choice of a client's request, which the dispatcher queues, places and resumes on its own."""

    id: str
    job: Job
    deliver: Callable[[Token | Failure], None]  # gets each position once, in order
    arrived_at: float
    chains: HashChains = field(default_factory=dict)
    first_choice: "RoutedRequest | None" = None  # the choice that has already prefilled the same prompt
    arrival_index: int = 0
    output: list[int] = field(default_factory=list)
    attempts: int = 0
    fruitless_attempts: int = 0  # since the last token
    fruitful_attempt: int = 0  # the last attempt that gave a token
    placement: Placement | None = None  # where the live attempt runs
    started_at: float = 0.0
    decode_worker: str | None = None  # the worker that gave the first token
    weights_id: str | None = None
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

    def resumed(self, request: RoutedRequest, reason: str) -> None: ...


class Dispatcher:
    """Queues requests, starts them on workers, and resumes them elsewhere when a worker fails.

    A request has at most one live attempt, and only that attempt's tokens are taken, so its output cannot fork.
    """

    def __init__(
        self, settings: RouterSettings, send: Callable[[str, Message], None], observer: Observer, policy: Policy = place
    ) -> None:
        self.workers: dict[str, WorkerView] = {}
        self.queue: list[RoutedRequest] = []  # in order of arrival
        self.targets: Targets | None = None  # None until the first worker joins
        self.scaling = Scaling()
        self._live: dict[str, RoutedRequest] = {}  # by attempt
        # A refused request that is being tried again. Nothing may pass it, or short prompts would starve a long one.
        self._barrier: RoutedRequest | None = None
        self._counter = count(1)
        self._usual_output_tokens, self._replies = _FIRST_OUTPUT_GUESS, 1
        self._prompt_lengths: deque[int] = deque(maxlen=_REQUESTS_REMEMBERED)
        self._long_prompt_tokens = 0
        self._now = 0.0  # the latest time that a caller has given
        self._settings, self._send, self._observer, self._policy = settings, send, observer, policy

    def submit(self, request: RoutedRequest, now: float) -> None:
        request.arrival_index, self._now = next(self._counter), now
        self.scaling.on_offered()
        if request.first_choice:
            request.arrival_index, request.was_accepted = request.first_choice.arrival_index, True
        else:
            self._prompt_lengths.append(len(request.job.prompt))
        self._requeue(request, now)
        self._dispatch()

    def cancel(self, *requests: RoutedRequest) -> None:
        """Forget these requests, whatever state they are in. Cancelling a request twice does no harm."""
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

    def on_scrape(self, worker: WorkerView, load: Load | None, included: list[str], now: float) -> None:
        """Take in a worker's scraped load, which is None if the scrape failed.

        `included` is what `worker.newly_accepted()` gave when the scrape began.
        """
        worker.full, self._now = False, now
        if load is not None:
            worker.on_scrape(load, included, now)
        self._dispatch()

    def on_message(self, message: Message, now: float) -> bool:
        """Handle a worker's message, and return False if any part of it was stale or unexpected."""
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
            self.scaling.on_tick(self.workers.values(), len(self._live), self._cluster_state())
        self._dispatch()

    def _derive_targets(self) -> None:
        if infos := [worker.info for worker in self.workers.values()]:
            self.targets = Targets.derive(self._settings.ttft_target, self._settings.itl_target, infos)

    def _cluster_state(self) -> ClusterState:
        assert self.targets is not None
        return ClusterState(
            self._settings.remote_prefill, self.targets, self._usual_output_tokens, self._long_prompt_tokens, self._now
        )

    def _is_servable(self, request: RoutedRequest) -> bool:
        features = self._features(request)
        return any(can_decode(worker, features) for worker in self.workers.values())

    def _dispatch(self) -> None:
        """Start every queued request that can be placed, in order of arrival.

        A request that will be late anyway lets others pass that can still be on time. Once it is overdue, or has been
        refused, the worker with the most free KV is kept for it.
        """
        if not self.queue or not self.workers:
            return
        index, all_busy, state, workers = 0, False, self._cluster_state(), list(self.workers.values())
        while index < len(self.queue) and self._barrier is None:
            request = self.queue[index]
            is_owed = request.was_refused or self._now - request.arrived_at > PATIENCE * state.targets.ttft_s
            if is_owed or not (all_busy and request.was_passed):
                features = self._features(request)
                if placement := self._policy(workers, features, state):
                    self._start(self.queue.pop(index), features, placement, state.targets)
                    continue
                # If it waits for a worker that is gone, that is no reason to hold up the others.
                if able := [worker for worker in workers if can_decode(worker, features)]:
                    if request.output or all(worker.full for worker in able):
                        return
                    if is_owed:
                        workers.remove(max(able, key=lambda worker: worker.free_tokens))
                        if not any(worker.role == "decode" for worker in workers):
                            return
                    all_busy = request.was_passed = True
            index += 1

    def _features(self, request: RoutedRequest) -> RequestFeatures:
        prompt, done, most = len(request.job.prompt), len(request.output), request.job.params.max_tokens or 0
        return RequestFeatures(
            known_tokens=prompt + done,
            max_total_tokens=prompt + most,
            output_tokens=min(most - done, self._usual_output_tokens),
            chains=request.chains,
            waited_s=math.inf if done else self._now - request.arrived_at,  # a reply that has begun yields to nothing
            weights_id=request.weights_id,
            failed_on=request.failed_on,
            beside=request.first_choice.decode_worker if request.first_choice and not request.attempts else None,
        )

    def _start(self, request: RoutedRequest, features: RequestFeatures, placement: Placement, targets: Targets) -> None:
        if not request.attempts:
            self.scaling.on_placed(features, placement)
        request.attempts += 1
        request.placement, request.started_at = placement, self._now
        self._live[request.attempt] = request
        self._barrier = request if request.was_refused else None
        for worker, load in placement.loads(features):
            worker.on_started(request.attempt, load, self._now)
            worker.last_picked = next(self._counter)
        prefill = placement.prefill
        peer = Peer(prefill.id, prefill.host, prefill.info.control_port) if prefill else None
        job = msgspec.structs.replace(request.job, output=list(request.output))
        self._send(placement.decode.id, Start(request.attempt, job, peer, targets.itl_s))

    def _on_accepted(self, request: RoutedRequest, now: float) -> None:
        assert request.placement is not None
        if self._barrier is request:
            self._barrier = None
        for worker in request.placement.workers:
            worker.on_accepted(request.attempt)
        if not request.was_accepted:
            request.was_accepted = True
            self._observer.placed(request.placement, now - request.arrived_at)

    def _on_token(self, request: RoutedRequest, token: Token, now: float) -> None:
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
            request.weights_id = placement.decode.weights_id
        request.output.append(token.sample.token)
        if token.finish_reason:
            self._end_attempt(request, release=False)
            self._note_length(request)
        request.deliver(token)

    def _note_length(self, request: RoutedRequest) -> None:
        if request.output:
            self._replies = min(self._replies + 1, _REQUESTS_REMEMBERED)
            self._usual_output_tokens += (len(request.output) - self._usual_output_tokens) / self._replies

    def _resume(self, request: RoutedRequest, reason: str, now: float) -> None:
        assert request.placement is not None
        if reason == "engine_error":
            request.failed_on |= {worker.id for worker in request.placement.workers}
        self._end_attempt(request, release=True)
        if request.attempts != request.fruitful_attempt:
            request.fruitless_attempts += 1
        if request.fruitless_attempts > MAX_FRUITLESS_ATTEMPTS:
            message = f"the request failed on {request.fruitless_attempts} tries in a row: {reason}"
            request.deliver(Failure(500, message))
        else:
            self._observer.resumed(request, reason)
            self._requeue(request, now)

    def _requeue(self, request: RoutedRequest, now: float) -> None:
        request.servable_at = now
        insort(self.queue, request, key=lambda queued: queued.arrival_index)

    def _end_attempt(self, request: RoutedRequest, release: bool) -> None:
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
