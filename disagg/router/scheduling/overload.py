"""What keeps an overloaded cluster from thrashing.

Computing a conversation that is not cached evicts one that is, which must then be computed again. So the cached ones
go first. Moving a conversation takes the link's time, and gains nothing while every worker has some of its own
waiting. So each worker takes its own first.
"""

from collections.abc import Collection, Iterable

from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.inputs import YIELDS_FOR, ClusterState
from disagg.router.scheduling.routed import RoutedRequest
from disagg.router.scheduling.targets import Targets

_NEWCOMERS_SHARE = 0.05  # of the workers' time, which is all that prompts that are not cached may take from others
_MUCH_LONGER = 2  # a request moves to a worker whose own requests wait once it has waited this many times as long


def find_home(request: RoutedRequest, workers: Collection[WorkerView]) -> WorkerView | None:
    """The worker that holds the most of a prompt, if that is over half of it."""
    home, known = None, request.num_tokens
    most = known // 2
    for worker in workers:
        may_hold_more = worker.prefixes.may_hold(worker.probe(request.chains, most))
        if may_hold_more and (held := worker.held(request.chains, known).total) > most:
            home, most = worker, held
    return home


def has_lost_home(request: RoutedRequest) -> bool:
    """Whether a prompt has been evicted while it waited. If it kept its place, it would evict the next in turn."""
    return request.home is not None and not request.attempts and find_home(request, [request.home]) is None


def yielding_s(
    request: RoutedRequest, waiting: Iterable[RoutedRequest], workers: Collection[WorkerView], state: ClusterState
) -> float:
    """For how long a prompt that is not cached lets those that are go ahead.

    With a fixed time, enough such prompts would come due to take all of the workers' time, and evict every cached
    conversation. So it is as long as those that wait would take in a small share of that time.
    """
    least_s = YIELDS_FOR * state.targets.ttft_s
    if not (state.is_conversational and workers):
        return least_s
    step = next(iter(workers)).step_time
    ahead = [each for each in waiting if each.yields_s and each.group.priority == request.group.priority]
    work_s = sum([step.compute_seconds(0, each.num_tokens) for each in ahead])
    return max(work_s / (_NEWCOMERS_SHARE * len(workers)), least_s)


def is_deferred(request: RoutedRequest, state: ClusterState) -> bool:
    """Whether a prompt that is not cached, and is late already, is only to take what cached conversations leave."""
    is_in_time = state.targets.ttft_s < state.now - request.arrived_at < request.yields_s
    return is_in_time and state.is_conversational and not (request.output or request.was_refused)


class Claims:
    """Which workers are kept from a request, during one pass through the queue."""

    def __init__(self, waiting: Iterable[RoutedRequest], targets: Targets, now: float) -> None:
        self.kept: set[WorkerView] = set()  # for requests that are ahead in the queue
        self._longest: dict[tuple[object, int], dict[WorkerView, float]] = {}  # waits, by line and by home
        self._now, late_at = now, now - targets.ttft_s
        late = [(each, each.home) for each in waiting if each.home and each.arrived_at < late_at and not each.output]
        for request, home in reversed(late):  # so the oldest is the last to be written
            self._longest.setdefault(_line(request), {})[home] = now - request.arrived_at

    def barred(self, request: RoutedRequest) -> set[WorkerView]:
        """Only requests of the same tenant and priority have a claim, since those rank above what is cached."""
        home, waits = request.home, self._longest.get(_line(request))
        if not waits or home is None or home.draining or home.role != "decode" or request.output:
            return self.kept
        waited_s = self._now - request.arrived_at
        return self.kept | {w for w, wait_s in waits.items() if w is not home and waited_s < _MUCH_LONGER * wait_s}


def _line(request: RoutedRequest) -> tuple[str, int]:
    return request.group.tenant.name, request.group.priority
