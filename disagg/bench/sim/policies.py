"""The ways of routing that simulations compare: ours, and baselines."""

from collections.abc import Collection
from dataclasses import dataclass

from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling import costs, filters
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures
from disagg.router.scheduling.placement import Placement, Policy, place
from disagg.router.scheduling.sources import Prefix, Sources


@dataclass(frozen=True)
class RoutingPolicy:
    place: Policy = place
    remote_prefill: str = "auto"
    fetches: bool = True
    has_tiers: bool = True


def in_turn(workers: Collection[WorkerView], features: RequestFeatures, state: ClusterState) -> Placement | None:
    decoders = [worker for worker in workers if filters.can_decode(worker, features)]
    prefillers = [worker for worker in workers if worker.role == "prefill"]
    if not (decoders := [worker for worker in decoders if not (worker.full or worker in features.barred)]):
        return None
    decode, prefill = (min(role, key=lambda worker: worker.last_picked) for role in (decoders, prefillers))
    return Placement(decode, prefill, "always", costs.Estimate(Prefix(), 0.0, 0.0, 0.0), features.known_tokens)


@dataclass(frozen=True)
class Sticky:
    """Cache-aware and load-aware routing without fetches, as other routers do it.

    A worker's score is in seconds: `affinity` times the time to compute what it lacks, its queue of prompts, and
    `load_s` for a pool that is full. A prompt goes to a prefill worker if its decode worker lacks more than `threshold`
    tokens. If the best worker has no room, the request waits for it until another has become as good.
    """

    affinity: float = 1.0
    load_s: float = 1.0
    threshold: float = 16384
    patience: float = 1.0

    def __call__(
        self, workers: Collection[WorkerView], request: RequestFeatures, state: ClusterState
    ) -> Placement | None:
        sources, known = Sources(workers, request, state), request.known_tokens
        decoders = [worker for worker in workers if filters.can_decode(worker, request)]
        roomy = [
            worker
            for worker in decoders
            if not (worker.full or worker in request.barred) and self._has_room(worker, request, state)
        ]
        if not roomy:
            return None

        def score(worker: WorkerView) -> float:
            prefix, used = sources.own(worker), 1 - worker.free_tokens / worker.info.capacity_tokens
            compute_s = worker.step_time.compute_seconds(prefix.tokens, known) + prefix.load_s
            return self.affinity * compute_s + worker.queue_s(state.now) + self.load_s * used

        scores = {worker: score(worker) for worker in decoders}
        decode = min(roomy, key=scores.__getitem__)
        if self.patience * (scores[decode] - min(scores.values())) > request.waited_s:
            return None
        lacking, prefillers = known - sources.held(decode).total, [w for w in workers if w.role == "prefill"]
        prefill = min(prefillers, key=score) if prefillers and lacking > self.threshold else None
        estimate = costs.estimate_prefill(prefill or decode, sources.own(prefill or decode), request, state)
        return Placement(decode, prefill, "above_threshold" if prefill else "below_threshold", estimate, lacking)

    def _has_room(self, worker: WorkerView, request: RequestFeatures, state: ClusterState) -> bool:
        return filters.has_room(worker, request, state) or filters.may_try_without_room(worker, request, state)


POLICIES = {
    "auto": RoutingPolicy(),
    "static": RoutingPolicy(remote_prefill="always"),
    "colocated": RoutingPolicy(remote_prefill="never"),
    "round-robin": RoutingPolicy(in_turn, "always", fetches=False),
}
