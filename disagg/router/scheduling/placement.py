"""Which workers take a request: filters say which may, costs say what each would take, and the cheapest is picked."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from disagg.router.cluster.views import InFlightLoad, WorkerView
from disagg.router.scheduling import costs, filters
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures

# Margins for what predictions get wrong.
_UNSURE_S = 0.01  # a prediction that is better by less than this is no better
_CLEARLY_SOONER = 2  # a local prefill must be this many times quicker to be preferred to a free prefill worker
_HALF_A_MISS = 0.5  # when two costs differ by more than this, the cheaper one probably spares a missed target


@dataclass(frozen=True, slots=True)
class Placement:
    decode: WorkerView
    prefill: WorkerView | None  # None if the decode worker computes the prompt itself
    reason: str
    estimate: costs.Estimate
    lacking_tokens: int  # the tokens of the prompt that the decode worker does not hold

    @property
    def workers(self) -> tuple[WorkerView, ...]:
        return (self.decode, self.prefill) if self.prefill else (self.decode,)

    def loads(self, request: RequestFeatures) -> list[tuple[WorkerView, InFlightLoad]]:
        """What starting the request adds to each of its workers."""
        decoding = InFlightLoad(1, request.known_tokens, self.lacking_tokens + self.decode.extra_tokens)
        if self.prefill is None:
            return [(self.decode, replace(decoding, prefill_s=self.estimate.prefill_s))]
        size = (self.lacking_tokens + self.decode.state_tokens) * self.decode.token_bytes
        prefilling = InFlightLoad(prefill_s=self.estimate.prefill_s, link_bytes=size)
        return [(self.decode, replace(decoding, link_bytes=size)), (self.prefill, prefilling)]


Policy = Callable[[Collection[WorkerView], RequestFeatures, ClusterState], Placement | None]


class _Option(NamedTuple):
    """A worker that could compute the prompt."""

    worker: WorkerView
    estimate: costs.Estimate
    may_start: bool  # otherwise the request would rather wait for a free worker
    has_failed: bool  # the request has failed there, so the worker is a last resort whatever it costs
    cost: float

    def rank(self, margin: float = 0.0) -> tuple[bool, float]:
        return self.has_failed, self.cost + margin


def place(workers: Collection[WorkerView], request: RequestFeatures, state: ClusterState) -> Placement | None:
    """Pick a decode worker, and a prefill worker or none. Return None if the request should wait."""
    decoders = [worker for worker in workers if filters.can_decode(worker, request) and not worker.full]
    if request.beside and (placement := _beside_first_choice(decoders, request, state)):
        return placement
    crowd = 1.25 * sum([worker.num_requests for worker in decoders]) / max(len(decoders), 1) + 1
    partners: dict[bytes, _Option | None] = {}
    best, best_rank = None, None
    for decode, held in filters.shortlist(decoders, request):
        # Filter.
        has_room = filters.has_room(decode, held, request, state)
        if not (has_room or filters.may_try_without_room(decode, request, state)):
            continue
        if filters.would_slow_its_betters(decode, request, state):
            continue
        if decode.handoff_key not in partners:
            partners[decode.handoff_key] = _pick_prefill_worker(workers, decode, request, state)
        chosen, other = _pick_local_or_remote(decode, held, partners[decode.handoff_key], request, state)
        if not chosen.may_start:
            continue
        # Cost.
        cost = chosen.cost + costs.decode_cost(decode, held, crowd, request, state)
        # Pick the fewest last resorts, then the least cost, then the worker that has gone longest without a request.
        last_resorts = [not has_room, chosen.has_failed, decode.id in request.failed_on].count(True)
        rank = last_resorts, cost, decode.last_picked
        if best_rank is None or rank < best_rank:
            prefill, reason = None if chosen.worker is decode else chosen.worker, _reason(chosen, other, state)
            best, best_rank = Placement(decode, prefill, reason, chosen.estimate, request.known_tokens - held), rank
    return best


def _beside_first_choice(decoders: list[WorkerView], request: RequestFeatures, state: ClusterState) -> Placement | None:
    """Place a further choice on the worker that has the first choice's blocks, if its batch has a place."""
    for decode in decoders:
        # A recurrent state that the choices can share is saved only where the prompt was computed.
        if decode.id == request.beside and decode.num_requests < decode.info.max_num_seqs and not decode.state_tokens:
            held = (request.known_tokens - 1) // decode.block_size * decode.block_size
            estimate = costs.estimate_prefill(decode, held, request, state)
            return Placement(decode, None, "prefix_held", estimate, request.known_tokens - held)
    return None


def _pick_prefill_worker(
    workers: Collection[WorkerView], decode: WorkerView, request: RequestFeatures, state: ClusterState
) -> _Option | None:
    """The best prefill worker for `decode`, and for every other decode worker with the same hand-off key.

    Since the answer is shared, it assumes that the whole prompt is transferred.
    """
    if state.remote_prefill == "never":
        return None
    options = []
    for worker, held in filters.shortlist([w for w in workers if filters.can_prefill(w, decode, request)], request):
        estimate = costs.estimate_prefill(worker, held, request, state)
        options += [
            _option(worker, costs.with_transfer(estimate, worker, worker, request.known_tokens), request, state)
        ]
    if startable := [option for option in options if option.may_start]:
        best = min(startable, key=lambda option: (option.rank(), option.worker.last_picked))
        options = [option for option in startable if option.rank() <= best.rank(_HALF_A_MISS)]
    elif options:  # one may still be on time for a decode worker that needs only part of the prompt
        best = min(options, key=lambda option: option.worker.last_picked)
    else:
        return None
    # Equals take turns, or a worker that looked a little slow at warm-up would get no work to prove itself on.
    held, soon_s = best.estimate.held_tokens, best.estimate.first_token_s + _UNSURE_S
    equals = [o for o in options if o.estimate.held_tokens >= held and o.estimate.first_token_s < soon_s]
    return min(equals, key=lambda option: option.worker.last_picked)


def _pick_local_or_remote(
    decode: WorkerView, held: int, partner: _Option | None, request: RequestFeatures, state: ClusterState
) -> tuple[_Option, _Option | None]:
    """The better way for a decode worker to get the prompt's KV, and the other way if there is one."""
    if partner is None:
        return _option(decode, costs.estimate_prefill(decode, held, request, state), request, state), None
    estimate = costs.with_transfer(partner.estimate, partner.worker, decode, request.known_tokens - held)
    remote = _option(partner.worker, estimate, request, state, costs.joining_cost(decode, request, state))
    if state.remote_prefill == "always":
        return remote, None
    local = _option(decode, costs.estimate_prefill(decode, held, request, state), request, state)
    if (behind_s := partner.worker.behind_s(state.now, request.passes)) < 0:
        # A free prefill worker gets the prompt unless the local way is clearly better.
        spares_a_miss = remote.rank() > local.rank(_HALF_A_MISS)
        sooner = estimate.first_token_s > _CLEARLY_SOONER * local.estimate.first_token_s + _UNSURE_S
        if not (spares_a_miss or sooner or held > estimate.held_tokens):
            return remote, local
    else:
        remote = remote._replace(cost=remote.cost + costs.headroom_cost(decode, behind_s, state))
    is_local = local.may_start and (not remote.may_start or local.rank() < remote.rank())
    return (local, remote) if is_local else (remote, local)


def _option(
    worker: WorkerView, estimate: costs.Estimate, request: RequestFeatures, state: ClusterState, extra_cost: float = 0
) -> _Option:
    cost, may_start = extra_cost + costs.prefill_cost(estimate, state), True
    if filters.is_late(estimate, request, state):
        cost, may_start = cost + 1, filters.may_start_late(worker, estimate, request, state)
    return _Option(worker, estimate, may_start, worker.id in request.failed_on, cost)


def _reason(chosen: _Option, other: _Option | None, state: ClusterState) -> str:
    """The label of a placement in `disagg_placements_total`."""
    if other is None:
        forced = "always" if chosen.worker.role == "prefill" else "no_prefill_worker"
        return "never" if state.remote_prefill == "never" else forced
    if chosen.worker.role == "prefill":
        return "default"
    local, remote = chosen.estimate, other.estimate
    if local.held_tokens > remote.held_tokens:
        return "prefix_held"
    gains = {
        "prefill_backed_up": remote.queue_s - local.queue_s,
        "slow_link": remote.exposed_transfer_s - costs.HANDOFF_S,
        "faster_here": max(remote.prefill_s - local.prefill_s, 1e-9),
    }
    return max(gains, key=gains.__getitem__)
