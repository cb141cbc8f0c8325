"""The order in which waiting requests are offered a worker, and which of them are shed when too many wait.

The order is by priority, then by which tenant has had least for its weight, and then by arrival. A prompt that is
not cached counts as arriving later than it did, so that under overload the cached conversations go on. A request that
has many choices holds only a few places in its line at a time, and its other choices come after the whole line.
"""

import heapq
import math
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any

from disagg.router.scheduling.routed import CHOICES_AT_ONCE, ChoiceGroup, RoutedRequest
from disagg.router.scheduling.shares import Shares
from disagg.router.tenants import Tenant

_Source = tuple[Callable[[], Any], Iterator[RoutedRequest]]  # how it ranks at the moment, and its requests


@dataclass(slots=True)
class _Line:
    """The waiting requests of one tenant at one priority."""

    tenant: Tenant
    priority: int
    requests: list[RoutedRequest] = field(default_factory=list)  # in order of arrival
    large_groups: dict[ChoiceGroup, None] = field(default_factory=dict)  # those with choices that are held back


class FairQueue:
    def __init__(self, shares: Shares) -> None:
        self._shares, self._arrivals = shares, count(1)
        self._latest_at = -math.inf  # a choice that was held back joins the line as if it arrived now
        self._lines: dict[tuple[str, int], _Line] = {}
        self._is_in_line: dict[RoutedRequest, bool] = {}  # for every request that waits
        self._num_choices: Counter[str] = Counter()  # by tenant

    def __len__(self) -> int:
        return len(self._is_in_line)

    def __iter__(self) -> Iterator[RoutedRequest]:
        return iter(list(self._is_in_line))

    def __contains__(self, request: RoutedRequest) -> bool:
        return request in self._is_in_line

    @property
    def num_choices(self) -> int:
        return self._num_choices.total()

    def is_held_back(self, request: RoutedRequest) -> bool:
        return not self._is_in_line.get(request, True)

    def is_near_front(self, request: RoutedRequest) -> bool:
        line = self._lines.get((request.group.tenant.name, request.group.priority))
        return line is not None and request in line.requests[:CHOICES_AT_ONCE]

    def add(self, request: RoutedRequest) -> None:
        """Queue a new request, or one whose attempt has ended and that keeps its place."""
        group = request.group
        if request.output and request.place_in_line:  # its reply has begun, so it yields no longer
            request.place_in_line = request.arrived_at, request.place_in_line[1]
        if request.attempts or request.first_choice:
            group.held_back.appendleft(request)
        else:
            group.held_back.append(request)
        if request.first_choice and not request.attempts and group.num_active < CHOICES_AT_ONCE:
            request.place_in_line = request.first_choice.place_in_line
        self._is_in_line[request] = False
        self._num_choices[group.tenant.name] += request.num_choices
        self._refill(group)

    def postpone(self, request: RoutedRequest) -> None:
        """Move a request that did not yield at first back in its line, by as long as it now does."""
        if place := request.place_in_line:
            request.place_in_line = place[0] + request.yields_s, place[1]
            self._lines[request.group.tenant.name, request.group.priority].requests.sort(
                key=attrgetter("place_in_line")
            )

    def take(self, request: RoutedRequest) -> None:
        """Remove a request from the queue. It counts as active until `on_ended`."""
        group = request.group
        if self._is_in_line.pop(request):
            self._lines[group.tenant.name, group.priority].requests.remove(request)
        else:
            group.held_back.remove(request)
            group.num_active += 1
        self._num_choices[group.tenant.name] -= request.num_choices
        self._refill(group)

    def on_ended(self, request: RoutedRequest, waits_again: bool = False) -> None:
        request.group.num_active -= 1
        if waits_again:
            self.add(request)
        elif request.group.held_back:
            self._refill(request.group)

    def in_order(self) -> Iterator[RoutedRequest]:
        """Every request that could be next. The caller may take each, and charge for it, before it asks for more."""
        lines = self._lines.values()
        return _least_first([(partial(self._rank, line), _in_order(line)) for line in lines])

    def fronts(self) -> list[RoutedRequest]:
        """The first few requests of each line."""
        lines = sorted(self._lines.values(), key=self._rank)
        return [request for line in lines for request in line.requests[:CHOICES_AT_ONCE]]

    def to_shed(self, newcomer: ChoiceGroup, num_choices: int, limit: int) -> list[RoutedRequest] | None:
        """The requests that must go so that a new one fits in the limit, or None if the new one must go itself."""
        excess, shed = self.num_choices + num_choices - limit, list[RoutedRequest]()
        if excess <= 0 or not self._is_in_line:
            return shed
        may_overflow = excess <= limit
        for group, own in self._less_deserving(newcomer, num_choices):
            # A reply that has begun is never shed, but it keeps no better request out until the queue is twice as full.
            if not group.has_begun:
                shed += own
            elif not may_overflow:
                continue
            if (excess := excess - sum(request.num_choices for request in own)) <= 0:
                return shed
        return None

    def _less_deserving(
        self, newcomer: ChoiceGroup, num_choices: int
    ) -> Iterator[tuple[ChoiceGroup, list[RoutedRequest]]]:
        """First the least urgent, then the tenant with most queued for its weight, then the largest and newest."""

        def rank(each: _Line | ChoiceGroup) -> tuple[int, float]:
            arriving = num_choices if each.tenant.name == newcomer.tenant.name else 0
            return each.priority, (self._num_choices[each.tenant.name] + arriving) / each.tenant.weight

        for line in sorted(self._lines.values(), key=rank, reverse=True):
            is_own = (line.tenant.name, line.priority) == (newcomer.tenant.name, newcomer.priority)
            if rank(line) > rank(newcomer) or (is_own and line.large_groups):
                members = {group: [*group.held_back] for group in reversed(line.large_groups)}
                for request in reversed(line.requests):
                    members.setdefault(request.group, []).append(request)
                largest_first = sorted(members.items(), key=lambda pair: -len(pair[1]))
                yield from (pair for pair in largest_first if not is_own or len(pair[1]) > num_choices)

    def _rank(self, line: _Line) -> tuple[int, float]:
        return line.priority, self._shares.level(line.tenant)

    def _refill(self, group: ChoiceGroup) -> None:
        """Give a group's held-back choices any places in the line that it is due."""
        key = group.tenant.name, group.priority
        line = self._lines.get(key) or self._lines.setdefault(key, _Line(group.tenant, group.priority))
        while group.held_back and group.num_active < CHOICES_AT_ONCE:
            request = group.held_back.popleft()
            self._latest_at = max(self._latest_at, request.arrived_at)
            request.place_in_line = request.place_in_line or (self._latest_at + request.yields_s, next(self._arrivals))
            insort(line.requests, request, key=attrgetter("place_in_line"))
            self._is_in_line[request], group.num_active = True, group.num_active + 1
        if group.held_back:
            line.large_groups[group] = None
        else:
            line.large_groups.pop(group, None)
        if not (line.requests or line.large_groups):
            del self._lines[key]


def _in_order(line: _Line) -> Iterator[RoutedRequest]:
    yield from list(line.requests)
    groups = line.large_groups
    yield from _least_first([(partial(attrgetter("num_active"), group), _while_taken(group)) for group in groups])


def _while_taken(group: ChoiceGroup) -> Iterator[RoutedRequest]:
    """A group's held-back choices, up to the first that the caller leaves in the queue."""
    offered = None
    while group.held_back and group.held_back[0] is not offered:
        yield (offered := group.held_back[0])


def _least_first(sources: list[_Source]) -> Iterator[RoutedRequest]:
    """Draw each request from the source that ranks first. Drawing from a source may change its rank."""
    heap = sorted((rank(), index) for index, (rank, _) in enumerate(sources))
    while len(heap) > 1:
        rank, requests = sources[index := heapq.heappop(heap)[1]]
        if request := next(requests, None):
            yield request
            heapq.heappush(heap, (rank(), index))
    for _, index in heap:
        yield from sources[index][1]
