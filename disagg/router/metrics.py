"""A router's metrics."""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from disagg.router.scheduling.dispatch import Dispatcher, RoutedRequest
from disagg.router.scheduling.placement import Placement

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
        self.requests = Counter(
            "disagg_requests", "Client requests, by how they ended.", ["outcome"], registry=registry
        )
        for outcome in ("finished", "cancelled", "rejected", "failed"):
            self.requests.labels(outcome)
        self.first_token = self._seconds("time_to_first_token", "From arrival to the first token.", _WAIT_BUCKETS)
        self.inter_token = _InterTokenHistogram()
        registry.register(self.inter_token)
        self._queue = self._seconds("queue", "From arrival until a decode worker accepts.", _WAIT_BUCKETS)
        self._placements = Counter(
            "disagg_placements", "Where requests were first sent to prefill.", ["prefill", "reason"], registry=registry
        )
        self._resumes = Counter("disagg_resumes", "Attempts that were started again.", ["reason"], registry=registry)
        self._replies = Counter(
            "disagg_replies", "Finished replies, by whether they met both targets.", ["targets"], registry=registry
        )
        self._tokens = Counter("disagg_tokens", "Of requests that have ended.", ["kind"], registry=registry)
        # A series that begins at 1 hides its first event from rate().
        for counter, values in (
            (self._resumes, ("worker_lost", "attempt_missing", "gap", "engine_error")),
            (self._replies, ("met", "missed")),
            (self._tokens, ("prompt", "output")),
        ):
            for value in values:
                counter.labels(value)
        self._prediction = Histogram(
            "disagg_first_token_prediction_ratio",
            "An attempt's real time to its first token, over the predicted one.",
            ["prefill"],
            buckets=(0.25, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4),
            registry=registry,
        )

    def watch(self, dispatcher: Dispatcher) -> None:
        def gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(f"disagg_{name}", description, labels, registry=self.registry)

        gauge("requests_queued", "Requests that wait in this router.").set_function(lambda: len(dispatcher.queue))
        desired = gauge("desired_replicas", "The workers that the whole cluster's load calls for.", "role")
        desired.labels("prefill").set_function(lambda: dispatcher.scaling.desired["prefill"])
        desired.labels("decode").set_function(lambda: dispatcher.scaling.desired["decode"])
        ready = gauge("workers_ready", "The workers that this router can use.", "role")
        for role in ("prefill", "decode"):
            ready.labels(role).set_function(partial(_count_ready, dispatcher, role))
        targets = gauge("target_seconds", "The latency targets, given or derived.", "latency")
        targets.labels("ttft").set_function(lambda: dispatcher.targets.ttft_s if dispatcher.targets else math.nan)
        targets.labels("itl").set_function(lambda: dispatcher.targets.itl_s if dispatcher.targets else math.nan)

    def ended(self, prompt_tokens: int, output_tokens: int, met_targets: bool | None) -> None:
        """Count a request that has ended. `met_targets` is None unless its reply was finished."""
        self._tokens.labels("prompt").inc(prompt_tokens)
        self._tokens.labels("output").inc(output_tokens)
        if met_targets is not None:
            self._replies.labels("met" if met_targets else "missed").inc()

    def prefilled(self, placement: Placement, took_s: float) -> None:
        predicted_s = max(placement.estimate.first_token_s, 1e-6)
        self._prediction.labels("remote" if placement.prefill else "local").observe(took_s / predicted_s)

    def placed(self, placement: Placement, waited_s: float) -> None:
        self._placements.labels("remote" if placement.prefill else "local", placement.reason).inc()
        self._queue.observe(waited_s)

    def resumed(self, request: RoutedRequest, reason: str) -> None:
        logger.warning("resuming after %d tokens: %s", len(request.output), reason, extra={"request": request.attempt})
        self._resumes.labels(reason).inc()

    def _seconds(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"disagg_{name}_seconds", description, buckets=buckets, registry=self.registry)


def _count_ready(dispatcher: Dispatcher, role: str) -> int:
    return len([worker for worker in dispatcher.workers.values() if worker.role == role and not worker.draining])
