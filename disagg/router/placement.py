"""Which workers take a request: filters, then costs, then a pick. Plain Python, with no I/O or clock."""

import math
from bisect import insort
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from disagg.router.costs import (
    HANDOFF_S,
    Demand,
    Estimate,
    Situation,
    computed_on,
    decoding_cost,
    held_tokens,
    holds_over,
    joins_late,
    need_of_headroom,
    shelved_tokens,
    shipped,
)
from disagg.router.views import Claim, WorkerView

PATIENCE = 5  # first-token targets, for which a request that is late anyway lets others pass

# Margins for what predictions get wrong.
_ON_TIME = 0.9  # of the first-token target
_UNSURE_S = 0.01  # a prediction that is better by less than this is no better
_CLEARLY_SOONER = 2  # times, for a local prefill to be taken over a prefill worker that is free
_HOME = 0.25  # off the cost of a decode worker that holds the whole prompt
_CROWDED = 0.5  # on the cost of one that has a quarter more streams than the mean
_LAST_RESORT = 1e6

_HEADROOM = 3  # for each first-token target by which a prefill worker is behind
_SHORTLISTED = 6  # by each measure


@dataclass(frozen=True, slots=True)
class Placement:
    decode: WorkerView
    prefill: WorkerView | None
    reason: str
    estimate: Estimate
    lacking_tokens: int  # on the decode worker

    @property
    def workers(self) -> tuple[WorkerView, ...]:
        return (self.decode, self.prefill) if self.prefill else (self.decode,)

    def claims(self, demand: Demand) -> list[tuple[WorkerView, Claim]]:
        stream, prefill_s = (
            Claim(1, demand.known_tokens, self.lacking_tokens + self.decode.extra_tokens),
            self.estimate.prefill_s,
        )
        if self.prefill is None:
            return [(self.decode, replace(stream, prefill_s=prefill_s))]
        size = (self.lacking_tokens + self.decode.state_tokens) * self.decode.token_bytes
        return [(self.decode, replace(stream, link_bytes=size)), (self.prefill, Claim(0, 0, 0, prefill_s, size))]


Policy = Callable[[Collection[WorkerView], Demand, Situation], Placement | None]


class _Option(NamedTuple):
    """A place to compute the prompt."""

    cost: float
    worker: WorkerView
    estimate: Estimate


def can_serve(worker: WorkerView, demand: Demand) -> bool:
    same_weights = demand.target in (None, worker.target)
    fits = demand.most_tokens <= worker.info.card.max_model_len
    return worker.role == "decode" and not worker.draining and same_weights and fits


def place(workers: Collection[WorkerView], demand: Demand, situation: Situation) -> Placement | None:
    """None means that the request is to wait."""
    decoders = [worker for worker in workers if can_serve(worker, demand) and not worker.full]
    for decode in decoders if demand.beside else ():
        # A recurrent state that the choices can share is saved only where the prompt was computed.
        if decode.id == demand.beside and decode.streams < decode.info.max_num_seqs and not decode.state_tokens:
            held = (demand.known_tokens - 1) // decode.block_size * decode.block_size
            estimate = computed_on(decode, held, demand, situation)
            return Placement(decode, None, "prefix_held", estimate, demand.known_tokens - held)
    crowd = 1.25 * sum([worker.streams for worker in decoders]) / max(len(decoders), 1) + 1
    partners: dict[bytes, _Option | None] = {}
    best, least = None, (math.inf, 0)
    for decode, held in _shortlist(decoders, demand):
        if decode.kind not in partners:
            partners[decode.kind] = _best_partner(decode.kind, workers, demand, situation)
        chosen, other = _options(decode, held, partners[decode.kind], demand, situation)
        if (rank := (chosen.cost + _seat_cost(decode, held, crowd, demand, situation), decode.last_picked)) < least:
            least, best = rank, (decode, held, chosen, other)
    if best is None:
        return None
    decode, held, chosen, other = best
    prefill = None if chosen.worker is decode else chosen.worker
    return Placement(decode, prefill, _reason(chosen, other, situation), chosen.estimate, demand.known_tokens - held)


def _shortlist(workers: list[WorkerView], demand: Demand) -> list[tuple[WorkerView, int]]:
    """The workers that are worth costing, with what each holds. In a large cluster, the best by each measure."""
    if len(workers) > 3 * _SHORTLISTED:
        workers = [worker for worker in workers if worker.id not in demand.failed_on] or workers
        # The quickest also come first among those that are alike in the other two measures.
        workers = sorted(workers, key=lambda w: w.step_time.seconds(w.streams + 1, w.context_tokens) / w.speedup)
        by_queue = sorted(workers, key=lambda worker: worker.busy_until)
        workers = list(dict.fromkeys(workers[:_SHORTLISTED] + _holding_most(workers, demand) + by_queue[:_SHORTLISTED]))
    return [(worker, held_tokens(worker, demand)) for worker in workers]


def _holding_most(workers: list[WorkerView], demand: Demand) -> list[WorkerView]:
    """One look rules out most of them, where finding how much each holds takes a dozen."""
    best: list[tuple[WorkerView, int]] = []
    for worker in workers:
        if len(best) < _SHORTLISTED or holds_over(worker, demand, best[-1][1]):
            insort(best, (worker, held_tokens(worker, demand)), key=lambda pair: -pair[1])
            del best[_SHORTLISTED:]
    return [worker for worker, _ in best]


def _best_partner(kind: bytes, workers: Collection[WorkerView], demand: Demand, situation: Situation) -> _Option | None:
    """It serves for all decode workers of a kind, so it is judged as if they held nothing."""
    if situation.remote_prefill == "never":
        return None
    known = demand.known_tokens
    able = [worker for worker in workers if worker.role == "prefill" and worker.kind == kind and not worker.draining]
    options = [
        _option(worker, shipped(computed_on(worker, held, demand, situation), worker, worker, known), demand, situation)
        for worker, held in _shortlist([worker for worker in able if known < worker.info.card.max_model_len], demand)
    ]
    if (best := min(options, key=lambda option: (option.cost, option.worker.last_picked), default=None)) is None:
        return None
    # Equals take turns, or a worker that looked a little slow at warm-up would get no work to prove itself on.
    held, soon_s = best.estimate.held_tokens, best.estimate.first_token_s + _UNSURE_S
    equals = [o for o in options if o.estimate.held_tokens >= held and o.estimate.first_token_s < soon_s]
    return min([o for o in equals if o.cost <= best.cost + 0.5], key=lambda option: option.worker.last_picked)


def _options(
    decode: WorkerView, held: int, partner: _Option | None, demand: Demand, situation: Situation
) -> tuple[_Option, _Option | None]:
    """The better way for this decode worker to come by the KV, and the other if there is one."""
    if partner is None:
        return _option(decode, computed_on(decode, held, demand, situation), demand, situation), None
    estimate = shipped(partner.estimate, partner.worker, decode, demand.known_tokens - held)
    remote = _option(partner.worker, estimate, demand, situation, joins_late(decode, demand, situation))
    if situation.remote_prefill == "always":
        return remote, None
    local = _option(decode, computed_on(decode, held, demand, situation), demand, situation)
    clearly = True
    if (behind_s := partner.worker.behind_s(situation.now)) < 0:
        spares_a_miss = remote.cost - local.cost > 0.5
        sooner = estimate.first_token_s > _CLEARLY_SOONER * local.estimate.first_token_s + _UNSURE_S
        clearly = spares_a_miss or sooner or held > estimate.held_tokens
    else:
        # Where long prompts can be on time only on a prefill worker, a queue there costs more than its wait.
        weight = _HEADROOM * need_of_headroom(decode, situation)
        remote = remote._replace(cost=remote.cost + weight * behind_s / situation.targets.ttft_s)
    return (local, remote) if clearly and local.cost < remote.cost else (remote, local)


def _option(worker: WorkerView, estimate: Estimate, demand: Demand, situation: Situation, misses: int = 0) -> _Option:
    """A request that would be late there, and hold up others too, is to wait for a worker that is free."""
    ttft_s = situation.targets.ttft_s
    cost = misses + estimate.cost(situation) + _LAST_RESORT * (worker.id in demand.failed_on)
    if demand.waited_s + estimate.first_token_s > _ON_TIME * ttft_s:
        overdue = demand.waited_s > PATIENCE * ttft_s and estimate.queue_s < ttft_s
        cost += 1 if overdue or worker.behind_s(situation.now) < 0 else math.inf
    return _Option(cost, worker, estimate)


def _seat_cost(decode: WorkerView, held: int, crowd: float, demand: Demand, situation: Situation) -> float:
    known, streams = demand.known_tokens, decode.streams
    cost = decoding_cost(decode, demand, situation) - _HOME * held / known + _CROWDED * (streams > crowd)
    needed, lateness = (
        known - held + decode.extra_tokens + demand.output_tokens,
        demand.waited_s / situation.targets.ttft_s,
    )
    needed += shelved_tokens(decode, demand) if held else 0
    if streams and 1 < lateness <= PATIENCE:  # it leaves room for one that can still be on time
        needed += min(situation.long_prompt_tokens, decode.info.capacity_tokens / 10)
    if decode.room_tokens < needed or streams >= decode.info.max_num_seqs:
        # Figures may be wrong, so one that is overdue asks all the same when nothing of this router's is left to end.
        cost += _LAST_RESORT if lateness > PATIENCE and not decode.has_claims else math.inf
    return cost + _LAST_RESORT * (decode.id in demand.failed_on)


def _reason(chosen: _Option, other: _Option | None, situation: Situation) -> str:
    if other is None:
        forced = "always" if chosen.worker.role == "prefill" else "no_prefill_worker"
        return "never" if situation.remote_prefill == "never" else forced
    if chosen.worker.role == "prefill":
        return "default"
    local, remote = chosen.estimate, other.estimate
    if local.held_tokens > remote.held_tokens:
        return "prefix_held"
    gains = {
        "prefill_backed_up": remote.queue_s - local.queue_s,
        "slow_link": remote.exposed_transfer_s - HANDOFF_S,
        "faster_here": max(remote.prefill_s - local.prefill_s, 1e-9),
    }
    return max(gains, key=gains.__getitem__)
