"""A router's metrics."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from disagg.protocol.messages import CACHE_TIERS
from disagg.router.events import Usage
from disagg.router.scheduling.dispatch import Dispatcher
from disagg.router.scheduling.placement import Placement
from disagg.router.scheduling.routed import RoutedRequest

logger = logging.getLogger(__name__)

_WAIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 120)
_GAP_BUCKETS = (0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class _InterTokenHistogram(Collector):
    """The histogram of the time between tokens, which only the event loop may update.

    prometheus_client's histogram takes two locks, which would be an eighth of the router's time for each token.
    """

    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(_GAP_BUCKETS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_GAP_BUCKETS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[Metric]:
        buckets = list(zip(map(floatToGoString, (*_GAP_BUCKETS, math.inf)), accumulate(self._counts), strict=True))
        yield HistogramMetricFamily("disagg_inter_token_seconds", "Between two tokens of a reply.", buckets, self._sum)


class RouterMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._by_tenant: dict[Counter, tuple[Counter, tuple[str, ...]]] = {}
        self.prompt_tokens = dict.fromkeys((*CACHE_TIERS, "computed"), 0)  # by where their KV came from
        outcomes = "finished", "cancelled", "rejected", "failed"
        self._requests = self._counters("requests", "Client requests, by how they ended.", "outcome", outcomes)
        self._replies = self._counters(
            "replies", "Finished replies, by whether they met both targets.", "targets", ("met", "missed")
        )
        self._tokens = self._counters("tokens", "Of requests that have ended.", "kind", ("prompt", "output"))
        self._first_token = self._seconds("time_to_first_token", "From arrival to the first token.", _WAIT_BUCKETS)
        self._tenant_first_token = self._seconds(
            "tenant_time_to_first_token", "From arrival to the first token.", _WAIT_BUCKETS, "tenant"
        )
        self._tenant_gap = self._seconds(
            "tenant_time_per_output_token", "The mean time between a reply's tokens.", _GAP_BUCKETS, "tenant"
        )
        self._preemptions = Counter(
            "disagg_tenant_preemptions", "Choices that gave up their room to others.", ["tenant"], registry=registry
        )
        self.inter_token = _InterTokenHistogram()
        registry.register(self.inter_token)
        self._queue = self._seconds("queue", "From arrival until a decode worker accepts.", _WAIT_BUCKETS)
        self._placements = Counter(
            "disagg_placements", "Where requests were first sent to prefill.", ["prefill", "reason"], registry=registry
        )
        self._resumes = Counter("disagg_resumes", "Attempts that were started again.", ["reason"], registry=registry)
        for reason in ("worker_lost", "attempt_missing", "gap", "engine_error"):
            self._resumes.labels(reason)  # a series that begins at 1 hides its first event from rate()
        self._moves = Counter("disagg_moved_streams", "Streams that left a draining worker.", registry=registry)
        self._prediction = Histogram(
            "disagg_first_token_prediction_ratio",
            "An attempt's real time to its first token, over the predicted one.",
            ["prefill"],
            buckets=(0.25, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4),
            registry=registry,
        )

    def watch(self, dispatcher: Dispatcher, are_tenants_stale: Callable[[], bool]) -> None:
        def gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(f"disagg_{name}", description, labels, registry=self.registry)

        gauge("requests_queued", "Requests that wait in this router.").set_function(lambda: len(dispatcher.queue))
        gauge("tenants_file_stale", "1 while the tenants file is missing or has an error.").set_function(
            are_tenants_stale
        )
        desired = gauge("desired_replicas", "The workers that the whole cluster's load calls for.", "role")
        desired.labels("prefill").set_function(lambda: dispatcher.scaling.desired["prefill"])
        desired.labels("decode").set_function(lambda: dispatcher.scaling.desired["decode"])
        ready = gauge("workers_ready", "The workers that this router can use.", "role")
        for role in ("prefill", "decode"):
            ready.labels(role).set_function(partial(_count_ready, dispatcher, role))
        targets = gauge("target_seconds", "The latency targets, given or derived.", "latency")
        targets.labels("ttft").set_function(lambda: dispatcher.targets.ttft_s if dispatcher.targets else math.nan)
        targets.labels("itl").set_function(lambda: dispatcher.targets.itl_s if dispatcher.targets else math.nan)

    def add_tenants(self, names: Iterable[str]) -> None:
        for name in names:
            for counter, values in self._by_tenant.values():
                for value in values:
                    counter.labels(name, value)
            for metric in (self._tenant_first_token, self._tenant_gap, self._preemptions):
                metric.labels(name)

    def on_request(self, tenant: str, outcome: str) -> None:
        self._count(self._requests, tenant, outcome)

    def on_first_token(self, tenant: str, seconds: float) -> None:
        self._first_token.observe(seconds)
        self._tenant_first_token.labels(tenant).observe(seconds)

    def on_prompt(self, tokens: int, cached_by_tier: dict[str, int]) -> None:
        for source, count in (cached_by_tier | {"computed": max(tokens - sum(cached_by_tier.values()), 0)}).items():
            self.prompt_tokens[source] += count

    def ended(self, tenant: str, usage: Usage, met_targets: bool | None, between_tokens_s: float | None) -> None:
        """Count a request that has ended. `met_targets` is None unless its reply was finished."""
        self._count(self._tokens, tenant, "prompt", usage.prompt_tokens)
        self._count(self._tokens, tenant, "output", usage.output_tokens)
        if met_targets is not None:
            self._count(self._replies, tenant, "met" if met_targets else "missed")
        if between_tokens_s is not None:
            self._tenant_gap.labels(tenant).observe(between_tokens_s)

    def preempted(self, request: RoutedRequest) -> None:
        logger.info("preempted after %d tokens", len(request.output), extra={"request": request.attempt})
        self._preemptions.labels(request.group.tenant.name).inc()

    def moved(self, request: RoutedRequest) -> None:
        logger.info("moving after %d tokens, as its worker stops", len(request.output), extra={"request": request.id})
        self._moves.inc()

    def prefilled(self, placement: Placement, took_s: float) -> None:
        predicted_s = max(placement.estimate.first_token_s, 1e-6)
        self._prediction.labels("remote" if placement.prefill else "local").observe(took_s / predicted_s)

    def placed(self, placement: Placement, waited_s: float) -> None:
        self._placements.labels("remote" if placement.prefill else "local", placement.reason).inc()
        self._queue.observe(waited_s)

    def resumed(self, request: RoutedRequest, reason: str) -> None:
        logger.warning("resuming after %d tokens: %s", len(request.output), reason, extra={"request": request.attempt})
        self._resumes.labels(reason).inc()

    def _seconds(self, name: str, description: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(f"disagg_{name}_seconds", description, labels, buckets=buckets, registry=self.registry)

    def _counters(self, name: str, description: str, label: str, values: tuple[str, ...]) -> Counter:
        """Make a counter of all tenants together, and beside it one by tenant."""
        total = Counter(f"disagg_{name}", description, [label], registry=self.registry)
        by_tenant = Counter(f"disagg_tenant_{name}", description, ["tenant", label], registry=self.registry)
        self._by_tenant[total] = by_tenant, values
        for value in values:
            total.labels(value)
        return total

    def _count(self, total: Counter, tenant: str, value: str, amount: int = 1) -> None:
        total.labels(value).inc(amount)
        self._by_tenant[total][0].labels(tenant, value).inc(amount)


def _count_ready(dispatcher: Dispatcher, role: str) -> int:
    return len([worker for worker in dispatcher.workers.values() if worker.role == role and not worker.draining])
