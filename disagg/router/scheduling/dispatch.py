"""Each request's life in a router: its wait, an attempt, its tokens, and a resume if the attempt fails."""

import logging
import math
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Protocol

import msgspec

from disagg.config.settings import RouterSettings
from disagg.protocol.load import Load
from disagg.protocol.messages import Accepted, Message, Missing, Peer, Refused, Release, Start, Token, Tokens
from disagg.protocol.sampling import Rank
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.filters import PATIENCE, can_decode
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures
from disagg.router.scheduling.placement import Placement, Policy, place
from disagg.router.scheduling.preemption import pick_victims
from disagg.router.scheduling.queue import FairQueue
from disagg.router.scheduling.ranks import Ranks
from disagg.router.scheduling.routed import CHOICES_AT_ONCE, ChoiceGroup, Failure, RoutedRequest
from disagg.router.scheduling.scaling import Scaling
from disagg.router.scheduling.shares import Shares
from disagg.router.scheduling.targets import Targets

logger = logging.getLogger(__name__)

MAX_FRUITLESS_ATTEMPTS = 3
QUEUE_IS_FULL = Failure(429, "the queue is full: try again shortly")
_CLAIMS_A_TICK = 16  # waiting requests for which preemption is considered
_FIRST_OUTPUT_GUESS = 256.0
_REQUESTS_REMEMBERED = 500


class Observer(Protocol):
    def placed(self, placement: Placement, waited_s: float) -> None: ...

    def prefilled(self, placement: Placement, took_s: float) -> None: ...

    def resumed(self, request: RoutedRequest, reason: str) -> None: ...

    def preempted(self, request: RoutedRequest) -> None: ...


class Dispatcher:
    """Queues requests, starts them on workers, and resumes them elsewhere when a worker fails.

    A request has at most one live attempt, and only that attempt's tokens are taken, so its output cannot fork.
    """

    def __init__(
        self, settings: RouterSettings, send: Callable[[str, Message], None], observer: Observer, policy: Policy = place
    ) -> None:
        self.workers: dict[str, WorkerView] = {}
        self._shares, self._ranks = Shares(), Ranks()
        self.queue = FairQueue(self._shares)
        self.targets: Targets | None = None  # None until the first worker joins
        self.scaling, self.max_queued_requests = Scaling(), settings.max_queued_requests
        self._live: dict[str, RoutedRequest] = {}  # by attempt
        # A refused request that is being tried again. Nothing may pass it, or short prompts would starve a long one.
        self._barrier: RoutedRequest | None = None
        self._picks = count(1)
        self._usual_output_tokens, self._replies = _FIRST_OUTPUT_GUESS, 1
        self._prompt_lengths: deque[int] = deque(maxlen=_REQUESTS_REMEMBERED)
        self._long_prompt_tokens = 0
        self._now = 0.0  # the latest time that a caller has given
        self._settings, self._send, self._observer, self._policy = settings, send, observer, policy

    def admits(self, group: ChoiceGroup, num_choices: int) -> bool:
        """Whether the queue takes a new request. If it is full, requests with a weaker claim are shed to make room."""
        if (shed := self.queue.to_shed(group, num_choices, self.max_queued_requests)) is None:
            self.scaling.on_offered()
            return False
        self._fail(shed, QUEUE_IS_FULL)
        return True

    def submit(self, request: RoutedRequest, now: float) -> None:
        self.submit_all([request], now)

    def submit_all(self, requests: list[RoutedRequest], now: float) -> None:
        """Queue some choices of one request."""
        self._now = now
        self._shares.on_arrival(requests[0].group.tenant)
        for request in requests:
            self.scaling.on_offered()
            if request.first_choice:
                request.was_accepted = True
            else:
                self._prompt_lengths.append(len(request.job.prompt))
            request.servable_at = now
            self.queue.add(request)
        self._dispatch()
        self._make_room(requests[:CHOICES_AT_ONCE])

    def cancel(self, *requests: RoutedRequest) -> None:
        """Forget these requests, whatever state they are in. Cancelling a request twice does no harm."""
        if [request for request in requests if self._forget(request)]:
            self._dispatch()

    def add_worker(self, worker: WorkerView) -> None:
        self.workers[worker.id] = worker
        self._derive_targets()
        self._dispatch()

    def remove_worker(self, worker_id: str, now: float) -> None:
        del self.workers[worker_id]
        self._now = now
        self._derive_targets()
        for attempt in self.attempts_on(worker_id):
            self._resume(self._live[attempt], "worker_lost")
        self._dispatch()

    def attempts_on(self, worker_id: str) -> list[str]:
        return [name for name, r in self._live.items() if r.placement and r.placement.decode.id == worker_id]

    def on_scrape(self, worker: WorkerView, load: Load | None, included: list[str], now: float) -> None:
        """Take in a worker's scraped load, which is None if the scrape failed.

        `included` is what `worker.newly_accepted()` gave when the scrape began.
        """
        worker.full, self._now = False, now
        if load is not None:
            speed = worker.speed
            worker.on_scrape(load, included, now)
            if worker.speed != speed:
                self._derive_targets()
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
                self._end_attempt(request, release=False, waits_again=True)
                worker.full = request.was_refused = True
            case Missing():
                for attempt in message.attempts:
                    if request := self._live.get(attempt):
                        self._resume(request, "attempt_missing")
            case _:
                return False
        self._dispatch()
        return effective

    def fail_all(self, failure: Failure) -> None:
        self._fail([*self._live.values(), *self.queue], failure)

    def on_tick(self, now: float) -> None:
        self._now, timeout_s, hopeless = now, self._settings.no_worker_timeout, []
        for request in self.queue:
            if self._is_servable(request):
                request.servable_at = now
            elif now - request.servable_at > timeout_s:
                hopeless.append(request)
        self._fail(hopeless, Failure(503, f"no decode worker has been ready for {timeout_s:.0f} s"))
        if lengths := sorted(self._prompt_lengths):
            self._long_prompt_tokens = lengths[len(lengths) * 9 // 10]
        if self.targets:
            self.scaling.on_tick(self.workers.values(), len(self._live), self._cluster_state())
        for request in self._live.values():
            self._shares.charge_for_output(request)
        self._shares.on_tick(now)
        self._dispatch()
        self._make_room(self.queue.fronts()[:_CLAIMS_A_TICK])

    def _derive_targets(self) -> None:
        if self.workers:
            given = self._settings.ttft_target, self._settings.itl_target
            targets = Targets.derive(*given, [worker.speed for worker in self.workers.values()])
            if targets != self.targets:
                self.targets = targets
                logger.info("%s", targets.describe(*given))

    def _cluster_state(self) -> ClusterState:
        assert self.targets is not None
        return ClusterState(
            self._settings.remote_prefill, self.targets, self._usual_output_tokens, self._long_prompt_tokens, self._now
        )

    def _is_servable(self, request: RoutedRequest) -> bool:
        features = self._features(request)
        return any(can_decode(worker, features) for worker in self.workers.values())

    def _dispatch(self) -> None:
        """Start every queued request that can be placed, in the queue's order.

        A request that will be late anyway lets others pass that can still be on time. Once it is overdue, or has been
        refused, the worker with the most free KV is kept for it.
        """
        if not self.queue or not self.workers:
            return
        all_busy, state, workers = False, self._cluster_state(), list(self.workers.values())
        for request in self.queue.in_order():
            if self._barrier:
                return
            is_owed = request.was_refused or self._now - request.arrived_at > PATIENCE * state.targets.ttft_s
            if is_owed or not (all_busy and request.was_passed):
                features = self._features(request)
                if placement := self._policy(workers, features, state):
                    self._start(request, features, placement, state.targets)
                # If it waits for a worker that is gone, that is no reason to hold up the others.
                elif able := [worker for worker in workers if can_decode(worker, features)]:
                    if request.output or all(worker.full for worker in able):
                        return
                    if is_owed:
                        workers.remove(max(able, key=lambda worker: worker.free_tokens))
                        if not any(worker.role == "decode" for worker in workers):
                            return
                    all_busy = request.was_passed = True

    def _make_room(self, requests: list[RoutedRequest]) -> None:
        """For each of these requests that waits near the front, preempt others if it has a better claim."""
        for request in requests:
            if self._live and self.queue.is_near_front(request) and not self._barrier:
                features, running = self._features(request), self._live.values()
                victims = pick_victims(request, features, self.workers.values(), running, self._shares)
                for victim in victims:
                    assert victim.placement is not None
                    # Its end frees all its tokens, and not only those that the worker lacked at its start.
                    victim.placement.decode.free_tokens += victim.num_tokens - victim.placement.lacking_tokens
                    self._end_attempt(victim, release=True, waits_again=True)
                    self._observer.preempted(victim)
                if victims:
                    self._dispatch()

    def _features(self, request: RoutedRequest) -> RequestFeatures:
        prompt, done, most = len(request.job.prompt), len(request.output), request.job.params.max_tokens or 0
        group = request.group
        rank = Rank(group.priority, self._shares.is_over_share(group.tenant), self.queue.is_held_back(request))
        return RequestFeatures(
            known_tokens=prompt + done,
            max_total_tokens=prompt + most,
            output_tokens=min(most - done, self._usual_output_tokens),
            chains=request.chains,
            waited_s=math.inf if done else self._now - request.arrived_at,  # a reply that has begun yields to nothing
            weights_id=request.weights_id,
            failed_on=request.failed_on,
            beside=request.first_choice.decode_worker if request.first_choice and not request.attempts else None,
            rank=rank,
            passes=self._ranks.share_behind(rank),
            is_outranked=self._ranks.is_outranked(rank, self._now),
        )

    def _start(self, request: RoutedRequest, features: RequestFeatures, placement: Placement, targets: Targets) -> None:
        self.queue.take(request)
        if not request.attempts:
            self.scaling.on_placed(features, placement)
            self._shares.charge(request.group.tenant, placement.estimate.compute_s)
        request.attempts += 1
        request.placement, request.started_at, request.group.has_begun = placement, self._now, True
        self._live[request.attempt] = request
        self._barrier = request if request.was_refused else None
        self._ranks.on_started(request.attempt, features.rank, placement.estimate.prefill_s, self._now)
        for worker, load in placement.loads(features):
            worker.on_started(request.attempt, load, self._now)
            worker.last_picked = next(self._picks)
        prefill = placement.prefill
        peer = Peer(prefill.id, prefill.host, prefill.info.control_port) if prefill else None
        job = msgspec.structs.replace(request.job, output=list(request.output), rank=features.rank)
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
            self._resume(request, "gap")
            return
        if token.grammar_error:
            self._fail([request], Failure(400, token.grammar_error, blames_grammar=True))
            return
        if token.finish_reason == "error":
            self._resume(request, "engine_error")
            return
        if token.origin is not None and (placement := request.placement):
            self._on_accepted(request, now)
            self._observer.prefilled(placement, now - request.started_at)
            for worker in placement.workers:
                worker.on_prefilled(token.attempt)
            self._ranks.on_prefilled(token.attempt)
            request.fruitless_attempts, request.fruitful_attempt, request.num_choices = 0, request.attempts, 1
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

    def _resume(self, request: RoutedRequest, reason: str) -> None:
        assert request.placement is not None
        if reason == "engine_error":
            request.failed_on |= {worker.id for worker in request.placement.workers}
        if request.attempts != request.fruitful_attempt:
            request.fruitless_attempts += 1
        if request.fruitless_attempts > MAX_FRUITLESS_ATTEMPTS:
            message = f"the request failed on {request.fruitless_attempts} tries in a row: {reason}"
            self._fail([request], Failure(500, message))
        else:
            self._end_attempt(request, release=True, waits_again=True)
            self._observer.resumed(request, reason)

    def _fail(self, requests: list[RoutedRequest], failure: Failure) -> None:
        for request in requests:
            self._forget(request)
            request.deliver(failure)

    def _forget(self, request: RoutedRequest) -> bool:
        if request.placement is not None:
            self._end_attempt(request, release=True)
            self._note_length(request)
        elif request in self.queue:
            self.queue.take(request)
            self.queue.on_ended(request)
        else:
            return False
        return True

    def _end_attempt(self, request: RoutedRequest, release: bool, waits_again: bool = False) -> None:
        self._shares.charge_for_output(request)
        placement, request.placement = request.placement, None
        assert placement is not None
        del self._live[request.attempt]
        if self._barrier is request:
            self._barrier = None
        placement.decode.full, request.servable_at = False, self._now
        for worker in placement.workers:
            worker.on_ended(request.attempt)
        self._ranks.on_prefilled(request.attempt)
        self.queue.on_ended(request, waits_again)
        if release and placement.decode.id in self.workers:
            self._send(placement.decode.id, Release(request.attempt))
