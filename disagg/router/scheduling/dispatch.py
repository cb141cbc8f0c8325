"""Each request's life in a router: its wait, an attempt, its tokens, and a resume if the attempt fails."""

import logging
import math
from collections.abc import Callable, Container
from dataclasses import replace
from itertools import count
from typing import Protocol

import msgspec

from disagg.config.settings import RouterSettings
from disagg.protocol.load import Load
from disagg.protocol.messages import Accepted, Message, Missing, Prefetched, Refused, Release, Start, Token, Tokens
from disagg.protocol.sampling import Job, Rank
from disagg.router.cluster.footprints import Footprints
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.costs import step_target_s
from disagg.router.scheduling.filters import can_decode, has_room, patience_used
from disagg.router.scheduling.inputs import PATIENCE, ClusterState, RequestFeatures
from disagg.router.scheduling.moves import Moves
from disagg.router.scheduling.overload import Claims, find_home, has_lost_home, is_deferred, yielding_s
from disagg.router.scheduling.placement import Placement, Policy, place
from disagg.router.scheduling.preemption import pick_victims
from disagg.router.scheduling.queue import FairQueue
from disagg.router.scheduling.ranks import Ranks
from disagg.router.scheduling.routed import CHOICES_AT_ONCE, ChoiceGroup, Failure, RoutedRequest
from disagg.router.scheduling.scaling import Scaling
from disagg.router.scheduling.shares import Shares
from disagg.router.scheduling.targets import Targets
from disagg.router.scheduling.traffic import Traffic

logger = logging.getLogger(__name__)

MAX_FRUITLESS_ATTEMPTS = 3
QUEUE_IS_FULL = Failure(429, "the queue is full: try again shortly")
_CLAIMS_A_TICK = 16  # waiting requests for which preemption is considered


class Observer(Protocol):
    def placed(self, placement: Placement, waited_s: float) -> None: ...

    def prefilled(self, placement: Placement, took_s: float) -> None: ...

    def resumed(self, request: RoutedRequest, reason: str) -> None: ...

    def preempted(self, request: RoutedRequest) -> None: ...

    def moved(self, request: RoutedRequest) -> None: ...


class Dispatcher:
    """Queues requests, starts them on workers, and resumes them elsewhere when a worker fails.

    A request has at most one live attempt, and only that attempt's tokens are taken, so its output cannot fork.
    """

    def __init__(
        self, settings: RouterSettings, send: Callable[[str, Message], None], observer: Observer, policy: Policy = place
    ) -> None:
        self.workers: dict[str, WorkerView] = {}
        self._shares, self._ranks, self._moves = Shares(), Ranks(), Moves(send)
        self._footprints, self._traffic = Footprints(), Traffic()
        self.queue = FairQueue(self._shares)
        self.targets: Targets | None = None  # None until the first worker joins
        self.scaling, self.max_queued_requests = Scaling(), settings.max_queued_requests
        self._live: dict[str, RoutedRequest] = {}  # by attempt
        # A refused request that is being tried again. Nothing may pass it, or short prompts would starve a long one.
        self._barrier: RoutedRequest | None = None
        self._picks = count(1)
        self._now = 0.0  # the latest time that a caller has given
        self._settings, self._send, self._observer, self._policy = settings, send, observer, policy

    def admits(self, group: ChoiceGroup, num_choices: int) -> bool:
        """Whether the queue takes a new request. If it is full, requests with a weaker claim are shed to make room."""
        if (shed := self.queue.to_shed(group, num_choices, self.max_queued_requests)) is None:
            self.scaling.on_offered()
            return False
        self._fail(shed, QUEUE_IS_FULL)
        group.size = num_choices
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
                self._look_up(request)
                self._traffic.on_arrival(request)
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
        self.workers.pop(worker_id).draining = True  # so that no request waits for it as its home
        self._now = now
        self._derive_targets()
        for attempt in self.attempts_on(worker_id):
            self._resume(self._live[attempt], "worker_lost")
        self._dispatch()

    def on_stopping(self, worker: WorkerView, now: float) -> None:
        """A worker has been told to stop. This may be called again."""
        worker.draining, self._now = True, now
        if worker.info.fetches and not worker.is_stopping:
            worker.is_stopping = True
            self._move_streams()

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
            case Prefetched() if self._moves.on_copied(message.attempt, now):
                self._move_streams()
            case _:
                return False
        self._dispatch()
        return effective

    def fail_all(self, failure: Failure) -> None:
        self._fail([*self._live.values(), *self.queue], failure)

    def on_tick(self, now: float) -> None:
        self._now = now
        self._fail_unservable()
        self._traffic.on_tick()
        for request in filter(has_lost_home, self.queue):
            self._look_up(request)
            self.queue.postpone(request)
        if self.targets:
            self.scaling.on_tick(self.workers.values(), len(self._live), self._cluster_state())
        for request in list(self._live.values()):
            self._shares.charge_for_output(request)
            if self._has_yielded_enough(request):  # what it has computed so far stays cached
                self._end_attempt(request, release=True, waits_again=True)
        self._shares.on_tick(now)
        if stopping := [worker for worker in self.workers.values() if worker.is_stopping]:
            self._move_streams()
            for worker in stopping:
                self._moves.offer_idle(worker, self.workers.values())
        self._dispatch(most_deferred=math.inf)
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
        traffic = self._traffic
        return ClusterState(
            remote_prefill=self._settings.remote_prefill,
            targets=self.targets,
            usual_output_tokens=traffic.usual_output_tokens,
            long_prompt_tokens=traffic.long_prompt_tokens,
            now=self._now,
            short_output_tokens=traffic.short_output_tokens,
            busy_share=traffic.busy_share,
            num_workers=max(len(self.workers), 1),
            is_conversational=traffic.cached_share > 0.5,
        )

    def _look_up(self, request: RoutedRequest) -> None:
        request.home = find_home(request, self.workers.values())
        if self.targets and not request.home:
            request.yields_s = yielding_s(request, self.queue, self.workers.values(), self._cluster_state())

    def _fail_unservable(self) -> None:
        """Fail the requests that no worker could have taken for too long, however busy."""
        timeout_s, hopeless, is_servable = self._settings.no_worker_timeout, [], dict[object, bool]()
        for request in self.queue:
            if (
                kind := (len(request.job.prompt) + (request.job.params.max_tokens or 0), request.weights_id)
            ) not in is_servable:
                features = self._features(request)
                is_servable[kind] = any(can_decode(worker, features) for worker in self.workers.values())
            if is_servable[kind]:
                request.servable_at = self._now
            elif self._now - request.servable_at > timeout_s:
                hopeless.append(request)
        self._fail(hopeless, Failure(503, f"no decode worker has been ready for {timeout_s:.0f} s"))

    def _has_yielded_enough(self, request: RoutedRequest) -> bool:
        if request.output or not (request.placement and request.placement.in_background):
            return False
        return patience_used(self._features(request), self._cluster_state()) > 1

    def _move_streams(self) -> None:
        """Copy each stream on a stopping worker to another, and then switch. One that has nowhere to go stays."""
        for request in list(self._live.values()):
            assert request.placement is not None
            if not ((origin := request.placement.decode).is_stopping and request.ran_on == origin.id):
                continue
            if (is_copied := request.attempt in self._moves) and not self._moves.is_due(request.attempt, self._now):
                continue
            target, features, state = self._moves.end(request.attempt), self._features(request), self._cluster_state()
            peers = [w for w in self.workers.values() if w.info.fetches and w.handoff_key == origin.handoff_key]
            if target in peers:
                peers = [origin, target]
            if (placement := self._policy(peers, features, replace(state, remote_prefill="never"))) is None:
                continue
            if not has_room(placement.decode, features, state):
                continue
            if is_copied and placement.decode is target:
                self._end_attempt(request, release=True, waits_again=True)
                self._observer.moved(request)
                self._start(request, features, placement, state)
            elif placement.source is origin:
                self._moves.begin(request.attempt, _job_so_far(request, features.rank), origin, placement, self._now)

    def _dispatch(self, most_deferred: float = 0) -> None:
        """Start every queued request that can be placed, in the queue's order.

        A request that will be late anyway lets others pass that can still be on time. Once it is overdue, or has been
        refused, the worker with the most free KV is kept for it. A deferred request is tried only if it has fewer
        tokens than `most_deferred`, so those are tried once a tick, and after one has failed only much shorter ones.
        """
        if not self.queue or not self.workers:
            return
        all_busy, state, workers = False, self._cluster_state(), self.workers.values()
        claims, decoders = Claims(self.queue, state.targets, self._now), {w for w in workers if w.role == "decode"}
        for request in self.queue.in_order():
            if self._barrier or claims.kept >= decoders:
                return
            if is_deferred(request, state) and not self._ranks.outranks(self._rank(request), self._now):
                if request.num_tokens < most_deferred and not self._try(
                    request, self._features(request, claims.kept), state
                ):
                    most_deferred = request.num_tokens / 2
                continue
            is_owed = request.was_refused or self._now - request.arrived_at > PATIENCE * state.targets.ttft_s
            if (all_busy and request.was_passed and not is_owed) or (barred := claims.barred(request)) >= decoders:
                continue
            if self._try(request, features := self._features(request, barred), state):
                continue
            # If it waits for a worker that is gone, that is no reason to hold up the others.
            if able := [worker for worker in workers if can_decode(worker, features) and worker not in barred]:
                if request.output or all(worker.full for worker in able):
                    return
                if is_owed:
                    claims.kept.add(max(able, key=lambda worker: worker.free_tokens))
                all_busy = request.was_passed = True

    def _try(self, request: RoutedRequest, features: RequestFeatures, state: ClusterState) -> bool:
        if placement := self._policy(self.workers.values(), features, state):
            self._start(request, features, placement, state)
        return placement is not None

    def _make_room(self, requests: list[RoutedRequest]) -> None:
        """For each of these requests that waits near the front, preempt others if it has a better claim."""
        for request in requests:
            if self._live and self.queue.is_near_front(request) and not self._barrier:
                features, running = self._features(request), self._live.values()
                victims = pick_victims(request, features, self.workers.values(), running, self._shares)
                for victim in victims:
                    assert victim.placement is not None
                    victim.placement.decode.free_tokens += len(victim.output)  # which came after its start
                    self._end_attempt(victim, release=True, waits_again=True)
                    self._observer.preempted(victim)
                if victims:
                    self._dispatch()

    def _rank(self, request: RoutedRequest) -> Rank:
        group = request.group
        return Rank(group.priority, self._shares.is_over_share(group.tenant), self.queue.is_held_back(request))

    def _features(self, request: RoutedRequest, barred: Container[WorkerView] = ()) -> RequestFeatures:
        prompt, done, most = len(request.job.prompt), len(request.output), request.job.params.max_tokens or 0
        rank = self._rank(request)
        return RequestFeatures(
            known_tokens=prompt + done,
            max_total_tokens=prompt + most,
            output_tokens=min(most - done, self._traffic.usual_output_tokens),
            chains=request.chains,
            waited_s=math.inf if done else self._now - request.arrived_at,  # a reply that has begun yields to nothing
            yields_s=request.yields_s,
            weights_id=request.weights_id,
            failed_on=request.failed_on,
            beside=request.first_choice.decode_worker if request.first_choice and not request.attempts else None,
            has_siblings=request.group.size > 1,
            ran_on=request.ran_on,
            barred=barred,
            rank=rank,
            passes=self._ranks.share_behind(rank),
            is_outranked=self._ranks.is_outranked(rank, self._now),
            outranks=self._ranks.outranks(rank, self._now),
        )

    def _start(
        self, request: RoutedRequest, features: RequestFeatures, placement: Placement, state: ClusterState
    ) -> None:
        self.queue.take(request)
        if not request.attempts:
            self._traffic.on_placed(placement.decode.busy_until > self._now)
            self.scaling.on_placed(features, placement)
            self._shares.charge(request.group.tenant, placement.estimate.compute_s)
        request.attempts += 1
        request.placement, request.started_at, request.group.has_begun = placement, self._now, True
        self._live[request.attempt] = request
        self._barrier = request if request.was_refused else None
        self._ranks.on_started(request.attempt, features.rank, placement.estimate.prefill_s, self._now)
        request.loaded = tuple(loads := placement.loads(features))
        for worker, load in loads.items():
            worker.on_started(request.attempt, load, self._now, placement.estimate.first_token_s)
        self._footprints.on_started(placement.decode, request.chains, self.workers.values())
        for worker in placement.workers:
            worker.last_picked = next(self._picks)
        prefill, source = (worker.peer if worker else None for worker in (placement.prefill, placement.source))
        sources = (None, source) if prefill else (source, None)
        itl_s = step_target_s(features, state) if prefill else state.targets.itl_s
        # The last field of a rank puts it behind the others of its tenant and priority.
        rank = features.rank._replace(is_extra_choice=True) if placement.in_background else features.rank
        start = Start(request.attempt, _job_so_far(request, rank), prefill, itl_s, *sources)
        self._send(placement.decode.id, start)

    def _on_accepted(self, request: RoutedRequest, now: float) -> None:
        assert request.placement is not None
        if self._barrier is request:
            self._barrier = None
        for worker in request.loaded:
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
            for worker in request.loaded:
                worker.on_prefilled(token.attempt, now)
            self._ranks.on_prefilled(token.attempt)
            request.fruitless_attempts, request.fruitful_attempt, request.num_choices = 0, request.attempts, 1
            request.decode_worker = request.decode_worker or placement.decode.id
            request.weights_id, request.ran_on = placement.decode.weights_id, placement.decode.id
        request.output.append(token.sample.token)
        if token.finish_reason:
            self._end_attempt(request, release=False)
            self._traffic.on_ended(request, len(self._live))
        request.deliver(token)

    def _resume(self, request: RoutedRequest, reason: str) -> None:
        assert request.placement is not None
        if reason == "engine_error":
            request.ran_on = None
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
            self._traffic.on_ended(request, len(self._live))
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
        for worker in request.loaded:
            worker.on_ended(request.attempt)
        self._moves.end(request.attempt)
        self._ranks.on_prefilled(request.attempt)
        self.queue.on_ended(request, waits_again)
        if release and placement.decode.id in self.workers:
            self._send(placement.decode.id, Release(request.attempt))


def _job_so_far(request: RoutedRequest, rank: Rank) -> Job:
    return msgspec.structs.replace(request.job, output=list(request.output), rank=rank)
