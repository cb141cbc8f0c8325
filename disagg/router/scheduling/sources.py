"""How a worker would come by a request's prefix: from its own tiers, from a peer, or from a request ahead of it."""

import math
from bisect import insort
from collections.abc import Collection
from operator import attrgetter
from typing import NamedTuple

from disagg.protocol.identity import Role
from disagg.router.cluster.prefixes import Held
from disagg.router.cluster.views import Arriving, WorkerView
from disagg.router.scheduling.inputs import PATIENCE, ClusterState, RequestFeatures

_FETCH_S = 0.003  # for a fetch's messages
_HOLDERS, _SOURCES_COMPARED = 6, 3
_LEAST_AWAITED_S = 0.02  # a prefix that is computed in less time is not worth waiting for
_LONGEST_WAIT = 1.5  # for another worker's prefix, as a multiple of the time to compute it here


class Prefix(NamedTuple):
    """The leading tokens of a prompt that a worker need not compute."""

    tokens: int = 0
    own_tokens: int = 0  # those that it holds itself, in any tier
    load_s: float = 0.0  # until all of them are in its pool
    source: WorkerView | None = None  # from which it fetches the others
    fetch_s: float = 0.0  # for how long that keeps their links busy
    is_awaited: bool = False  # an earlier request is still bringing it, so this one cannot start yet


class Sources:
    """What the workers hold of one request's prompt. Each worker is looked up once at most."""

    def __init__(self, workers: Collection[WorkerView], request: RequestFeatures, state: ClusterState) -> None:
        self._workers, self._request, self._state = workers, request, state
        self._held: dict[WorkerView, Held] = {}
        self._most: dict[Role, list[WorkerView]] = {}
        self._lenders: dict[bytes, list[WorkerView]] = {}  # by hand-off key
        self._arriving: dict[tuple[bytes, int], list[tuple[Arriving, WorkerView]]] = {}
        # It never waits for a request of a worse rank, nor once it is overdue.
        self._may_wait = not request.passes and request.waited_s <= PATIENCE * state.targets.ttft_s

    def held(self, worker: WorkerView) -> Held:
        if (held := self._held.get(worker)) is None:
            request = self._request
            if worker.id == request.ran_on:  # the request's chain covers only its prompt
                held = Held(*[(request.known_tokens - 1) // worker.block_size * worker.block_size] * 3)
            else:
                held = worker.held(request.chains, request.known_tokens)
            self._held[worker] = held
        return held

    def soon_held(self, worker: WorkerView) -> int:
        """The tokens that a worker holds, or that an earlier request is bringing there."""
        held, request = self.held(worker).total, self._request
        found = worker.has_arriving and worker.arriving(request.chains, (held + request.known_tokens) // 2, 0.0)
        return found.tokens if found else held

    def holding_most(self, role: Role) -> list[WorkerView]:
        """The few workers of a role that hold the most of the prompt. Among equals, the least busy come first.

        One look-up rules out most workers, whereas finding how much a worker holds takes a dozen.
        """
        if (best := self._most.get(role)) is not None:
            return best
        best, request, probes = self._most.setdefault(role, []), self._request, dict[object, int | None]()
        workers = [worker for worker in self._workers if worker.role == role and worker.id not in request.failed_on]
        for worker in sorted(workers, key=attrgetter("link_bytes", "num_requests")):
            if len(best) == _HOLDERS and worker.id != request.ran_on:
                if (kind := (worker.handoff_key, worker.prefixes.stride, worker.info.fetches)) not in probes:
                    probes[kind] = worker.probe(request.chains, self._held[best[-1]].total)
                if not worker.prefixes.may_hold(probes[kind]):
                    continue
            if self.held(worker).total > (self._held[best[-1]].total if len(best) == _HOLDERS else 0):
                insort(best, worker, key=lambda each: -self._held[each].total)
                del best[_HOLDERS:]
                probes.clear()
        return best

    def own(self, worker: WorkerView) -> Prefix:
        """What a worker has without a fetch."""
        total, in_memory, in_pool = self.held(worker)
        if total == in_pool:
            return Prefix(total, total)
        if _disk_s(worker, total - in_memory) > worker.step_time.compute_seconds(in_memory, total):
            total = in_memory  # the worker leaves a disk alone that is slower than computing
        load_s = worker.moved_bytes(in_memory - in_pool) / worker.load_rates["host"]
        return Prefix(total, total, load_s + _disk_s(worker, total - in_memory))

    def best(self, worker: WorkerView) -> Prefix:
        """The worker's own prefix, or a peer's longer one if fetching that is quicker than computing it."""
        best = own = self.own(worker)
        most_gain_s = 0.0
        for source in self._lenders_to(worker):
            if (held := self._held[source]).total > own.tokens:
                fetch_s = _fetch_s(worker, held.total - own.tokens, source)
                wait_s = max(worker.link_bytes, source.link_bytes) / _fetch_rate(worker, source)
                wait_s += _FETCH_S + _disk_s(source, held.total - max(held.in_memory, own.tokens))
                gain_s = self._compute_s(worker, own.tokens, held.total) - wait_s - fetch_s
                if source.is_stopping and source.id == self._request.ran_on:
                    gain_s = math.inf  # the stream runs on while its blocks are copied, however long that takes
                if gain_s > most_gain_s:
                    best = Prefix(held.total, own.tokens, own.load_s + wait_s + fetch_s, source, fetch_s)
                    most_gain_s = gain_s
                if not source.link_bytes and held.in_memory == held.total:
                    break  # the others hold no more, and cannot send sooner
        return (self._may_wait and self._awaited(worker, best)) or best

    def _awaited(self, worker: WorkerView, best: Prefix) -> Prefix | None:
        """The prefix that an earlier request is bringing, if it is most of what the worker lacks and is worth the wait.

        A worker looks a prompt up once, so two requests that start together would both compute or fetch it.
        """
        chains, known, now = self._request.chains, self._request.known_tokens, self._state.now
        if worker.step_time.compute_seconds(best.own_tokens, known) < 2 * _LEAST_AWAITED_S:
            return None

        def longest_wait_s(tokens: int) -> float:
            return _LONGEST_WAIT * (self._compute_s(worker, best.own_tokens, tokens) + worker.queue_s(now))

        found = worker.arriving(chains, (best.own_tokens + known) // 2, now)
        if found and found.wait_s < longest_wait_s(tokens := min(found.tokens, known - 1)):
            return Prefix(tokens, tokens, found.wait_s, is_awaited=True)
        half = (best.tokens + known) // 2
        if not worker.info.fetches or worker.step_time.compute_seconds(best.tokens, half) < _LEAST_AWAITED_S:
            return None
        if (key := (worker.handoff_key, half)) not in self._arriving:
            peers = [w for w in self._workers if w.has_arriving and w.info.fetches and w.handoff_key == key[0]]
            self._arriving[key] = [(found, peer) for peer in peers if (found := peer.arriving(chains, half, now))]
        for found, peer in self._arriving[key]:
            fetch_s = _fetch_s(worker, (tokens := min(found.tokens, known - 1)) - best.own_tokens, peer)
            # A link that has not been measured may be slow, so nothing waits in the hope of a quick fetch.
            if 0 < 2 * fetch_s < self._compute_s(worker, best.tokens, tokens) and found.wait_s < longest_wait_s(tokens):
                return Prefix(tokens, best.own_tokens, found.wait_s + fetch_s, peer, fetch_s, is_awaited=True)
        return None

    def _lenders_to(self, worker: WorkerView) -> list[WorkerView]:
        """The peers that hold the most, and among equals those whose links are least busy. They may be draining."""
        if not worker.info.fetches:
            return []
        if (key := worker.handoff_key) not in self._lenders:
            peers = [*self.holding_most("decode"), *self.holding_most("prefill")]
            peers = [peer for peer in peers if peer.info.fetches and peer.handoff_key == key]
            self._lenders[key] = sorted(peers, key=lambda peer: -self._held[peer].total)[:_SOURCES_COMPARED]
        return self._lenders[key]

    def _compute_s(self, worker: WorkerView, start: int, end: int) -> float:
        """The time on the clock, less that of one step, which a fetch would not spare."""
        step, batch = worker.step_time, (worker.num_requests, worker.context_tokens)
        clock_s = step.prompt_seconds(start, end, worker.info.max_num_batched_tokens, *batch, self._state.targets.itl_s)
        return clock_s - step.seconds(*batch)


def _fetch_rate(worker: WorkerView, source: WorkerView) -> float:
    """A rate that is not known is taken to be infinite, so that the link is tried and measured."""
    if rate := worker.load_rates.get("peer"):
        return rate
    return min(worker.link_bytes_a_second, source.link_bytes_a_second, source.load_rates.get("peer", math.inf))


def _fetch_s(worker: WorkerView, tokens: int, source: WorkerView) -> float:
    return worker.moved_bytes(tokens) / _fetch_rate(worker, source)


def _disk_s(worker: WorkerView, tokens: int) -> float:
    size = max(tokens, 0) * worker.held_share(tokens) * worker.token_bytes
    return size / worker.load_rates.get("disk", math.inf)
