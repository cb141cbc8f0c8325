"""How many workers of each role the load calls for."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean

from disagg.protocol.identity import Role
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures
from disagg.router.scheduling.placement import Placement
from disagg.router.scheduling.targets import Targets

_MEMORY_S = 20.0
_HOLD_S = 120.0  # a count comes down only when fewer workers would have been enough for this long
_SURPLUS = 1.15  # a count comes down only to one that leaves this much to spare
_FULLEST = 0.8  # the share of the inter-token target, a pool and a batch to plan for, since load is never even
_BUSIEST, _IDLEST = 0.85, 0.3  # the share of its time that a prefill worker is planned to compute


@dataclass(slots=True)
class _Recent:
    """Sums over recent traffic, in which older traffic decays exponentially."""

    seconds: float = 0.0
    offered: float = 0.0  # requests, including those that were shed or still wait
    placed: float = 0.0
    prefill_s: float = 0.0  # on workers of either role
    prefill_squares: float = 0.0
    context_tokens: float = 0.0
    own_requests: float = 0.0  # this router's running requests, integrated over time
    all_requests: float = 0.0

    def fade(self, kept: float) -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) * kept)


class Scaling:
    """Works out the desired number of workers of each role.

    It goes by the load that is offered, because the load that is served stops growing when the workers are full.
    A router sees only its own requests, so it scales them up by its share of the requests that workers report.
    """

    def __init__(self) -> None:
        self.desired: dict[Role, int] = {"prefill": 1, "decode": 1}
        self._recent, self._ticked_at, self._watched_s = _Recent(), math.nan, 0.0
        self._idle_s = 0.0  # since the last request
        self._needs: deque[tuple[float, dict[Role, float]]] = deque()

    def on_offered(self) -> None:
        self._recent.offered, self._idle_s = self._recent.offered + 1, 0.0

    def on_placed(self, features: RequestFeatures, placement: Placement) -> None:
        worker, recent = placement.prefill or placement.decode, self._recent
        span = placement.estimate.held_tokens, features.known_tokens
        prefill_s = worker.step_time.prompt_seconds(*span, worker.info.max_num_batched_tokens)
        recent.placed += 1
        recent.prefill_s += prefill_s
        recent.prefill_squares += prefill_s**2
        recent.context_tokens += features.known_tokens + features.output_tokens / 2

    def on_tick(self, workers: Collection[WorkerView], own_requests: int, state: ClusterState) -> None:
        now, remote = state.now, state.remote_prefill != "never"
        recent, elapsed = self._recent, now - self._ticked_at if now > self._ticked_at else 0.0
        self._ticked_at = now
        if not (decoders := [worker for worker in workers if worker.role == "decode" and not worker.draining]):
            return  # with nothing to measure by, the last counts stand
        recent.seconds += elapsed
        recent.own_requests += own_requests * elapsed
        recent.all_requests += sum(worker.num_requests for worker in decoders) * elapsed
        prefillers = len([w for w in workers if w.role == "prefill" and not w.draining]) if remote else 0
        self._needs.append((now, self._need(decoders, prefillers, state)))
        recent.fade(math.exp(-elapsed / _MEMORY_S))
        while now - self._needs[0][0] > _HOLD_S:
            self._needs.popleft()
        for role, need in self._needs[-1][1].items():
            enough = math.ceil(_SURPLUS * max(needs[role] for _, needs in self._needs))
            self.desired[role] = max(min(self.desired[role], enough), math.ceil(need), 1)
        self._watched_s += elapsed
        if self._watched_s < _MEMORY_S:  # a router that has just started knows too little to ask for fewer
            self.desired["prefill"] = max(self.desired["prefill"], prefillers)
            self.desired["decode"] = max(self.desired["decode"], len(decoders))
        self._idle_s += elapsed
        if not remote or self._idle_s > _HOLD_S:  # decode workers compute the first prompts that come after
            self.desired["prefill"] = 0

    def _need(self, decoders: list[WorkerView], prefillers: int, state: ClusterState) -> dict[Role, float]:
        recent, targets, output_tokens = self._recent, state.targets, state.usual_output_tokens
        if not recent.prefill_s:
            return {"prefill": 0.0, "decode": 0.0}
        routers = max((recent.all_requests + 1) / (recent.own_requests + 1), 1.0)
        rate = routers * recent.offered / max(recent.seconds, _MEMORY_S / 2)  # or the first burst would pass for a rate
        computing = rate * recent.prefill_s / recent.placed  # how many workers the prompts would keep busy
        # In a queue that is this busy, nine in ten wait less than what the target leaves of a long prompt's time.
        long_s = recent.prefill_squares / recent.prefill_s
        busy = min(max(1 - 1.5 * long_s / targets.ttft_s, _IDLEST), _BUSIEST)
        overflow = max(computing - prefillers * busy, 0.0) / busy  # the prompts that fall to decode workers
        speed = fmean(
            _most_tokens_a_second(worker, recent.context_tokens / recent.placed, targets) for worker in decoders
        )
        return {"prefill": computing / busy, "decode": rate * output_tokens / speed + overflow}


def _most_tokens_a_second(worker: WorkerView, context_tokens: float, targets: Targets) -> float:
    """A decode worker's throughput with the largest batch that holds the inter-token target."""
    step, batch = worker.step_time, max(int(_FULLEST * worker.largest_batch(context_tokens)), 1)
    # Drafts gain less as a batch grows, so a gain seen at this load is not counted on for the fullest.
    while batch > 1 and step.seconds(batch, batch * context_tokens) > _FULLEST * targets.itl_s:
        batch = batch * 15 // 16
    return batch / step.seconds(batch, batch * context_tokens)
