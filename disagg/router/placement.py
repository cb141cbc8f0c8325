"""Which workers take a request: filters, then scores, then a pick. Plain Python, with no I/O or clock."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from disagg.protocol.identity import WorkerInfo
from disagg.protocol.load import Load

_STEPS_QUEUED = 2  # one running and one ready. Any more waits in the router, where it can still go elsewhere


@dataclass(slots=True, eq=False)
class WorkerView:
    """What a router knows of a worker: its last scrape, and what this router has sent it since."""

    info: WorkerInfo
    host: str
    load: Load = field(default_factory=Load)
    unseen: dict[str, int] = field(default_factory=dict)  # attempt: its prompt tokens to compute there
    full: bool = False  # it refused a request, and nothing has changed since
    draining: bool = False
    last_picked: int = 0

    @property
    def requests(self) -> float:
        return self.load.requests + len(self.unseen)

    @property
    def backlog_tokens(self) -> float:
        return self.load.backlog_tokens + sum(self.unseen.values())

    @property
    def takes_prompts(self) -> bool:
        return self.backlog_tokens < _STEPS_QUEUED * self.info.max_num_batched_tokens


@dataclass(frozen=True, slots=True)
class Demand:
    known_tokens: int
    most_tokens: int
    fingerprint: str | None  # a stream that has begun stays on the same weights
    failed_on: frozenset[str]  # workers to try last


@dataclass(frozen=True, slots=True)
class Placement:
    decode: WorkerView
    prefill: WorkerView | None
    reason: str


def can_serve(worker: WorkerView, demand: Demand) -> bool:
    info = worker.info
    same_weights = demand.fingerprint in (None, info.identity.fingerprint)
    return (
        info.role == "decode" and not worker.draining and same_weights and demand.most_tokens <= info.card.max_model_len
    )


def place(workers: Iterable[WorkerView], demand: Demand, remote_prefill: str) -> Placement | None:
    """None means that the request is to wait."""
    workers = [worker for worker in workers if not worker.draining]
    decoders = [worker for worker in workers if can_serve(worker, demand) and not worker.full]
    for decode in sorted(
        decoders, key=lambda w: (w.info.id in demand.failed_on, w.requests, w.load.kv_usage, w.last_picked)
    ):
        placement = _choose_prefill(decode, workers, demand, remote_prefill)
        if (placement.prefill or decode).takes_prompts:
            return placement
    return None


def _choose_prefill(decode: WorkerView, workers: list[WorkerView], demand: Demand, remote_prefill: str) -> Placement:
    if remote_prefill == "never":
        return Placement(decode, None, "never")
    partners = [
        worker
        for worker in workers
        if worker.info.role == "prefill"
        and demand.known_tokens < worker.info.card.max_model_len
        and not decode.info.identity.mismatch(worker.info.identity)
    ]
    if not partners:
        return Placement(decode, None, "no_prefill_worker")
    prefill = min(
        partners, key=lambda worker: (worker.info.id in demand.failed_on, worker.backlog_tokens, worker.last_picked)
    )
    if remote_prefill == "always":
        return Placement(decode, prefill, "always")
    # With no stream to delay, computing the prompt now beats waiting behind more than a step of others.
    if not decode.requests and prefill.backlog_tokens > prefill.info.max_num_batched_tokens:
        return Placement(decode, None, "prefill_backed_up")
    return Placement(decode, prefill, "default")
