"""Which running requests give up their room to one that has a better claim.

No capacity is kept idle for requests that may come. Instead, a request that has more than its due is put back in the
queue when room is needed, and later resumes as it would after a failure. Its blocks stay cached until they are reused.
"""

from collections import Counter, defaultdict
from collections.abc import Collection

from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling import filters
from disagg.router.scheduling.inputs import RequestFeatures
from disagg.router.scheduling.routed import CHOICES_AT_ONCE, RoutedRequest
from disagg.router.scheduling.shares import Shares

_CLEARLY_MORE = 2  # so that two tenants whose levels keep crossing do not preempt each other


def pick_victims(
    request: RoutedRequest,
    features: RequestFeatures,
    workers: Collection[WorkerView],
    running: Collection[RoutedRequest],
    shares: Shares,
) -> list[RoutedRequest]:
    """The requests on one worker whose preemption makes room for `request` at the least loss, if there are any."""
    if not (candidates := _weaker(request, running, shares)):
        return []
    plans = []
    for worker in [worker for worker in workers if filters.can_decode(worker, features) and not worker.full]:
        shared = worker.running_tokens(features.chains, worker.held(features.chains, features.known_tokens).in_pool)
        tokens = filters.needed_tokens(worker, features) - worker.free_tokens
        tokens -= shared * worker.held_share(features.known_tokens)
        places, victims = worker.num_requests + 1 - worker.info.max_num_seqs, []
        if tokens <= 0 and places <= 0:
            return []  # it waits for something else than room
        for victim in candidates[worker.id]:
            victims.append(victim)
            tokens, places = tokens - victim.num_tokens * worker.held_share(victim.num_tokens), places - 1
            if tokens <= 0 and places <= 0:
                plans.append(victims)
                break
    return min(plans, key=lambda plan: (-plan[-1].group.priority, sum(each.num_tokens for each in plan)), default=[])


def _weaker(
    request: RoutedRequest, running: Collection[RoutedRequest], shares: Shares
) -> dict[str, list[RoutedRequest]]:
    """By worker, the running requests that have a weaker claim. The least urgent and the youngest come first."""
    ours, by_worker = request.group, defaultdict[str, list[RoutedRequest]](list)
    unlike = [
        each
        for each in running
        if each.group.priority > ours.priority or each.group.tenant is not ours.tenant or each.group.is_large
    ]
    if not unlike:
        return by_worker
    held = Counter(each.group.tenant.name for each in running)
    is_due, fair_level = not shares.is_over_share(ours.tenant), _CLEARLY_MORE * shares.level(ours.tenant)
    fair_places, spared = (held[ours.tenant.name] + 1) / ours.tenant.weight, Counter[object]()
    for other in sorted(unlike, key=lambda each: each.started_at):
        theirs = other.group
        spared[theirs] += 1
        if theirs.priority != ours.priority:
            is_weaker = theirs.priority > ours.priority
        elif theirs.tenant.name != ours.tenant.name:
            holds_more = held[theirs.tenant.name] / theirs.tenant.weight > fair_places
            is_weaker = is_due and holds_more and shares.level(theirs.tenant) > fair_level
        else:
            is_weaker = theirs is not ours and spared[theirs] > CHOICES_AT_ONCE
        if is_weaker and other.placement:
            by_worker[other.placement.decode.id].append(other)
    for own in by_worker.values():
        own.sort(key=lambda each: (each.group.priority, each.started_at), reverse=True)
    return by_worker
