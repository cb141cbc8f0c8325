"""A router's metrics."""

import logging

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from disagg.router.dispatch import Request
from disagg.router.placement import Placement

logger = logging.getLogger(__name__)

_WAIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 120)
_GAP_BUCKETS = (0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class RouterMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "disagg_requests", "Client requests, by how they ended.", ["outcome"], registry=registry
        )
        for outcome in ("finished", "cancelled", "rejected", "failed"):
            self.requests.labels(outcome)
        self.queued = Gauge("disagg_requests_queued", "Requests that wait in this router.", registry=registry)
        self.first_token = self._seconds("time_to_first_token", "From arrival to the first token.", _WAIT_BUCKETS)
        self.inter_token = self._seconds("inter_token", "Between two tokens of a reply.", _GAP_BUCKETS)
        self._queue = self._seconds("queue", "From arrival until a decode worker accepts.", _WAIT_BUCKETS)
        self._placements = Counter(
            "disagg_placements", "Where requests were first sent to prefill.", ["prefill", "reason"], registry=registry
        )
        self._resumes = Counter("disagg_resumes", "Attempts that were started again.", ["reason"], registry=registry)

    def placed(self, placement: Placement, waited_s: float) -> None:
        self._placements.labels("remote" if placement.prefill else "local", placement.reason).inc()
        self._queue.observe(waited_s)

    def resumed(self, request: Request, reason: str) -> None:
        logger.warning("resuming after %d tokens: %s", len(request.output), reason, extra={"request": request.attempt})
        self._resumes.labels(reason).inc()

    def _seconds(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"disagg_{name}_seconds", description, buckets=buckets, registry=self.registry)
