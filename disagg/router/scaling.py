"""How many workers of each role the load calls for. Plain Python, with no I/O or clock."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean

from disagg.protocol.identity import Role
from disagg.router.costs import Demand, Situation
from disagg.router.placement import Placement
from disagg.router.targets import Targets
from disagg.router.views import WorkerView

_MEMORY_S = 20.0
_HOLD_S = 120.0  # a count comes down only when fewer would have done for this long
_SURPLUS = 1.15  # and with this much to spare
_FULLEST = 0.8  # of the inter-token target, a pool and a batch: load is never spread quite evenly
_BUSIEST, _IDLEST = 0.85, 0.3  # the share of its time that a prefill worker is planned to compute


@dataclass(slots=True)
class _Recent:
    """Sums in which the past fades."""

    seconds: float = 0.0
    offered: float = 0.0  # requests, those that were shed or still wait among them
    placed: float = 0.0
    prefill_s: float = 0.0  # wherever they were computed
    prefill_squares: float = 0.0
    context_tokens: float = 0.0
    own_streams: float = 0.0  # this router's
    all_streams: float = 0.0

    def fade(self, kept: float) -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) * kept)


class Scaling:
    """It goes by the load that is offered and not that which is served, which stops growing when workers are full.

    A router sees only its own requests, so it scales them up by its share of the streams that workers report.
    """

    def __init__(self) -> None:
        self.desired: dict[Role, int] = {"prefill": 1, "decode": 1}
        self._recent, self._ticked_at, self._watched_s = _Recent(), math.nan, 0.0
        self._needs: deque[tuple[float, dict[Role, float]]] = deque()

    def on_offered(self) -> None:
        self._recent.offered += 1

    def on_placed(self, demand: Demand, placement: Placement) -> None:
        computer, recent = placement.prefill or placement.decode, self._recent
        span = placement.estimate.held_tokens, demand.known_tokens
        prefill_s = computer.step_time.prompt_seconds(*span, computer.info.max_num_batched_tokens)
        recent.placed += 1
        recent.prefill_s += prefill_s
        recent.prefill_squares += prefill_s**2
        recent.context_tokens += demand.known_tokens + demand.output_tokens / 2

    def on_tick(self, workers: Collection[WorkerView], own_streams: int, situation: Situation) -> None:
        now, remote = situation.now, situation.remote_prefill != "never"
        recent, elapsed = self._recent, now - self._ticked_at if now > self._ticked_at else 0.0
        self._ticked_at = now
        if not (decoders := [worker for worker in workers if worker.role == "decode" and not worker.draining]):
            return  # with nothing to measure by, the last counts stand
        recent.seconds += elapsed
        recent.own_streams += own_streams * elapsed
        recent.all_streams += sum(worker.streams for worker in decoders) * elapsed
        prefillers = sum(worker.role == "prefill" and not worker.draining for worker in workers) if remote else 0
        self._needs.append((now, self._need(decoders, prefillers, situation)))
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
        self.desired["prefill"] *= remote

    def _need(self, decoders: list[WorkerView], prefillers: int, situation: Situation) -> dict[Role, float]:
        recent, targets, output_tokens = self._recent, situation.targets, situation.usual_output_tokens
        if not recent.prefill_s:
            return {"prefill": 0.0, "decode": 0.0}
        routers = max((recent.all_streams + 1) / (recent.own_streams + 1), 1.0)
        rate = routers * recent.offered / max(recent.seconds, _MEMORY_S / 2)  # or the first burst would pass for a rate
        computing = rate * recent.prefill_s / recent.placed  # workers' worth
        # In a queue that is this busy, nine in ten wait less than what the target leaves of a long prompt's time.
        long_s = recent.prefill_squares / recent.prefill_s
        busy = min(max(1 - 1.5 * long_s / targets.ttft_s, _IDLEST), _BUSIEST)
        overflow = max(computing - prefillers * busy, 0.0) / busy  # which decode workers have to take
        speed = fmean(
            _most_tokens_a_second(worker, recent.context_tokens / recent.placed, targets) for worker in decoders
        )
        return {"prefill": computing / busy, "decode": rate * output_tokens / speed + overflow}


def _most_tokens_a_second(worker: WorkerView, context_tokens: float, targets: Targets) -> float:
    """With the largest batch that holds the target."""
    info, step = worker.info, worker.step_time
    batch = max(int(_FULLEST * min(info.max_num_seqs, info.capacity_tokens / context_tokens)), 1)
    # Drafts gain less as a batch grows, so a gain seen at this load is not counted on for the fullest.
    while batch > 1 and step.seconds(batch, batch * context_tokens) > _FULLEST * targets.itl_s:
        batch = batch * 15 // 16
    return batch / step.seconds(batch, batch * context_tokens)
