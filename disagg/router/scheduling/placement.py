"""Which workers take a request: filters say which may, costs say what each would take, and the cheapest is picked."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from heapq import nsmallest
from typing import NamedTuple

from disagg.router.cluster.views import InFlightLoad, WorkerView
from disagg.router.scheduling import costs, filters
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures
from disagg.router.scheduling.sources import Prefix, Sources

_SPARE = 4  # prefill workers that are considered for decoding

# Margins for what predictions get wrong.
_UNSURE_S = 0.01  # a prediction that is better by less than this is no better
_CLEARLY_SOONER = 2  # a local prefill must be this many times quicker to be preferred to a free prefill worker
_UNLIKELY = 0.1  # the chance of a miss that a free prefill worker is worth
_HALF_A_MISS = 0.5  # when two costs differ by more than this, the cheaper one probably spares a missed target


@dataclass(frozen=True, slots=True)
class Placement:
    decode: WorkerView
    prefill: WorkerView | None  # None if the decode worker computes the prompt itself
    reason: str
    estimate: costs.Estimate
    lacking_tokens: int  # the tokens of the prompt that the decode worker does not hold
    in_background: bool = False  # its worker computes the prompt only when it has no other

    @property
    def source(self) -> WorkerView | None:
        """From which the worker that computes the prompt fetches its prefix."""
        return self.estimate.prefix.source

    @property
    def workers(self) -> tuple[WorkerView, ...]:
        """Those that run the request."""
        return (self.decode, self.prefill) if self.prefill else (self.decode,)

    def loads(self, request: RequestFeatures) -> dict[WorkerView, InFlightLoad]:
        """What starting the request adds to each of its workers, and to its source."""
        decode, known, prefix = self.decode, request.known_tokens, self.estimate.prefix
        pool_tokens = known + decode.extra_tokens - decode.running_tokens(request.chains, known - self.lacking_tokens)
        pool_tokens = int(pool_tokens * decode.held_share(known))
        loads = {decode: InFlightLoad(1, known, pool_tokens, chain=decode.chain(request.chains))}
        computing = self.prefill or decode
        loads.setdefault(computing, InFlightLoad(chain=loads[decode].chain)).prefill_s = self.estimate.prefill_s
        loads[computing].in_background = self.in_background
        for sender, receiver, tokens in (
            (self.prefill, decode, self.lacking_tokens),
            (prefix.source, computing, prefix.tokens - prefix.own_tokens),
        ):
            for end in (sender, receiver) if sender else ():
                loads.setdefault(end, InFlightLoad()).link_bytes += end.moved_bytes(tokens)
        return loads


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
    """Pick a worker to decode, and perhaps a prefill worker and a source. Return None if the request should wait."""
    open_workers = [worker for worker in workers if not (worker.full or worker in request.barred)]
    decoders = [worker for worker in open_workers if filters.can_decode(worker, request)]
    if request.beside and (placement := _beside_first_choice(decoders, request, state)):
        return placement
    if filters.must_wait(workers, request, state):
        return None
    spare = filters.spare_decoders(open_workers, decoders, request, state)
    crowd = 1.25 * sum([worker.num_requests for worker in decoders]) / max(len(decoders), 1) + 1
    sources, partners = Sources(workers, request, state), dict[bytes, _Option | None]()
    if len(spare) > _SPARE:
        spare = nsmallest(_SPARE, spare, lambda w: (max(w.busy_until, state.now), w.num_requests))
    best, best_rank = None, None
    for decode in filters.shortlist(decoders, request, sources) + spare:
        # Filter.
        has_room = filters.has_room(decode, request, state)
        if not (has_room or filters.may_try_without_room(decode, request, state)):
            continue
        if filters.would_slow_its_betters(decode, request, state):
            continue
        # Cost. If decoding there costs more than all of the best placement so far, its prefill need not be costed.
        held = sources.held(decode).total
        cost = costs.decode_cost(decode, sources.soon_held(decode), crowd, request, state)
        cost += costs.eviction_cost(decode, request, state)
        if best_rank is not None and best_rank[:2] < (0, cost):
            continue
        if decode.role == "decode" and decode.handoff_key not in partners:
            partners[decode.handoff_key] = _pick_prefill_worker(workers, decode, sources, request, state)
        partner = partners[decode.handoff_key] if decode.role == "decode" else None
        chosen, other = _pick_local_or_remote(decode, sources, partner, request, state)
        if not chosen.may_start:
            continue
        # Pick the fewest last resorts, then the least cost, then the worker that has gone longest without a request.
        last_resorts = [not has_room, chosen.has_failed, decode.id in request.failed_on].count(True)
        rank = last_resorts, cost + chosen.cost, decode.last_picked
        if best_rank is None or rank < best_rank:
            best, best_rank = (decode, chosen, other, held), rank
    if best is None or best[1].estimate.prefix.is_awaited:
        return None
    decode, chosen, other, held = best
    prefill, reason = None if chosen.worker is decode else chosen.worker, _reason(decode, chosen, other, state)
    in_background = filters.goes_to_background(chosen.estimate, request, state)
    return Placement(decode, prefill, reason, chosen.estimate, request.known_tokens - held, in_background)


def _beside_first_choice(decoders: list[WorkerView], request: RequestFeatures, state: ClusterState) -> Placement | None:
    """Place a further choice on the worker that has the first choice's blocks, if its batch has a place."""
    for decode in decoders:
        # A recurrent state that the choices can share is saved only where the prompt was computed.
        if decode.id == request.beside and decode.num_requests < decode.info.max_num_seqs and not decode.state_tokens:
            held = (request.known_tokens - 1) // decode.block_size * decode.block_size
            estimate = costs.estimate_prefill(decode, Prefix(held, held), request, state)
            return Placement(decode, None, "prefix_held", estimate, request.known_tokens - held)
    return None


def _pick_prefill_worker(
    workers: Collection[WorkerView], decode: WorkerView, sources: Sources, request: RequestFeatures, state: ClusterState
) -> _Option | None:
    """The best prefill worker for `decode`, and for every other decode worker with the same hand-off key.

    Since the answer is shared, it assumes that the whole prompt is transferred.
    """
    if state.remote_prefill == "never":
        return None
    options = []
    for worker in filters.shortlist([w for w in workers if filters.can_prefill(w, decode, request)], request, sources):
        estimate = costs.estimate_prefill(worker, sources.best(worker), request, state)
        estimate = costs.with_transfer(estimate, worker, worker, request.known_tokens)
        options.append(_option(worker, estimate, request, state))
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
    decode: WorkerView, sources: Sources, partner: _Option | None, request: RequestFeatures, state: ClusterState
) -> tuple[_Option, _Option | None]:
    """The better way for a decode worker to get the prompt's KV, and the other way if there is one."""
    here = costs.estimate_prefill(decode, sources.best(decode), request, state)
    local, held = _option(decode, here, request, state), here.prefix.own_tokens
    if partner is None or (here.prefix.is_awaited and here.prefix.source is None and state.remote_prefill != "always"):
        return local, None
    estimate = costs.with_transfer(partner.estimate, partner.worker, decode, request.known_tokens - held)
    remote = _option(partner.worker, estimate, request, state, joining := costs.joining_cost(decode, request, state))
    if state.remote_prefill == "always":
        return remote, None
    if (behind_s := partner.worker.behind_s(state.now, request.passes)) < 0:
        # A free prefill worker gets the prompt unless the local way is clearly better.
        spares_a_miss = remote.rank() > local.rank(_HALF_A_MISS) or joining > _UNLIKELY
        sooner = estimate.first_token_s > _CLEARLY_SOONER * local.estimate.first_token_s + _UNSURE_S
        is_nearer = held > estimate.prefix.own_tokens or estimate.prefix.source is not None
        if remote.may_start and not (spares_a_miss or sooner or is_nearer):
            return remote, local
    else:
        remote = remote._replace(cost=remote.cost + costs.headroom_cost(decode, behind_s, state))
    if filters.goes_to_background(here, request, state):
        return remote, local  # it would slow that worker's replies for long
    is_local = local.may_start and (not remote.may_start or local.rank() < remote.rank())
    return (local, remote) if is_local else (remote, local)


def _option(
    worker: WorkerView,
    estimate: costs.Estimate,
    request: RequestFeatures,
    state: ClusterState,
    extra_cost: float = 0,
) -> _Option:
    cost, may_start = extra_cost + costs.prefill_cost(estimate, state), True
    if filters.is_late(estimate, request, state):
        cost, may_start = cost + 1, filters.may_start_late(worker, estimate, request, state)
    return _Option(worker, estimate, may_start, worker.id in request.failed_on, cost)


def _reason(decode: WorkerView, chosen: _Option, other: _Option | None, state: ClusterState) -> str:
    """The label of a placement in `disagg_placements_total`."""
    if decode.role == "prefill":
        return "decoded_on_prefill_worker"
    if other is None:
        forced = "always" if chosen.worker.role == "prefill" else "no_prefill_worker"
        return "never" if state.remote_prefill == "never" else forced
    if chosen.worker.role == "prefill":
        return "default"
    local, remote = chosen.estimate, other.estimate
    if local.prefix.own_tokens > remote.prefix.own_tokens:
        return "prefix_held"
    gains = {
        "prefill_backed_up": remote.queue_s - local.queue_s,
        "slow_link": remote.exposed_transfer_s - costs.HANDOFF_S,
        "faster_here": max(remote.prefill_s - local.prefill_s, 1e-9),
    }
    return max(gains, key=gains.__getitem__)
