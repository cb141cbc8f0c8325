"""Searching simulations for the most conversations that a cluster keeps within its targets."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from disagg.bench.load.conversations import Conversations, all_turns
from disagg.bench.load.outcomes import GOOD_SHARE
from disagg.bench.load.segments import UnboundedCache
from disagg.bench.sim.closed_loop import ClosedLoop
from disagg.bench.sim.policies import RoutingPolicy, Sticky
from disagg.bench.sim.simulation import Setting
from disagg.protocol.identity import Identity

CONVERSATION_POLICIES = "auto", "sticky", "pool-only"

_RESOLUTION, _FIRST_STRIDE = 1.03, 1.15
_MOST_CONVERSATIONS = 2**16
_MEASURED_TURNS, _LEAST_S, _MOST_S = 4000, 120.0, 1200.0
# The values that are tried for each of a baseline's knobs, the likeliest first.
_KNOBS: dict[str, tuple[float, ...]] = {
    "affinity": (16, 4, 64),
    "load_s": (4, 1, 16),
    "threshold": (16384, 4096, 49152),
}


class Variant(NamedTuple):
    """A split of the workers, and the tuning of a baseline."""

    prefill: int
    sticky: Sticky | None


@dataclass(frozen=True, slots=True)
class Capacity:
    conversations: int
    variant: Variant
    report: dict[str, Any]

    def describe(self, setting: Setting, gpus: int) -> dict[str, Any]:
        prefill, sticky = self.variant
        split = {"prefill": prefill, "decode": setting.decode_workers(gpus, prefill)}
        sizes = {"conversations": self.conversations, "gpus": setting.gpus_of(**split)} | split
        return sizes | self.report | ({"tuning": asdict(sticky)} if sticky else {})


class CapacitySearch:
    """The search for one policy. With `fixed_prefill`, only that split of the workers is tried."""

    def __init__(
        self, setting: Setting, trace: Conversations, policy: str, gpus: int, fixed_prefill: int | None = None
    ) -> None:
        self._setting, self._trace, self._policy = setting, trace, policy
        self._gpus, self._fixed_prefill = gpus, fixed_prefill
        turns = trace.turns
        self._cycle_s = fmean(turn.think_s + turn.output_tokens * setting.targets.itl_s / 2 for turn in turns)

    def most(self) -> Capacity | None:
        """Each change to the best variant so far is tried only at a load that would beat it."""
        if self._gpus < self._setting.gpus_of(self._fixed_prefill or 0, 1):
            return None
        sticky = None if self._policy == "auto" else Sticky(**{name: values[0] for name, values in _KNOBS.items()})
        variant, count, missed = Variant(self._fixed_prefill or 0, sticky), self._guess(), math.inf
        while not (best := self._serves(count, variant)):
            if count == 1:
                return None
            count, missed = int(count / (_FIRST_STRIDE if missed == math.inf else 1.5)) or 1, count
        best = self._raise(best, missed)
        while better := self._beats(best, self._next_split(best.variant)):
            best = better
        for name in _KNOBS:
            best = self._beats(best, self._retuned(best.variant, name)) or best
        return best

    def run(self, count: int, variant: Variant, may_give_up: bool = False) -> dict[str, Any] | None:
        policy = RoutingPolicy()
        if variant.sticky:
            policy = RoutingPolicy(variant.sticky, fetches=False, has_tiers=self._policy != "pool-only")
        split = variant.prefill, self._setting.decode_workers(self._gpus, variant.prefill)
        seconds = min(max(_MEASURED_TURNS * self._cycle_s / count, _LEAST_S), _MOST_S)
        return ClosedLoop(self._setting, policy, split, self._trace, count).measure(seconds, may_give_up)

    def _serves(self, count: int, variant: Variant) -> Capacity | None:
        if not (report := self.run(count, variant, may_give_up=True)) or report["good_share"] < GOOD_SHARE:
            return None
        # A conversation that waits misses only one turn, however long that is, but it is not going on.
        return Capacity(count, variant, report) if report["waiting"] <= math.ceil((1 - GOOD_SHARE) * count) else None

    def _beats(self, best: Capacity, variants: Iterator[Variant]) -> Capacity | None:
        count = math.ceil(best.conversations * _RESOLUTION)
        better = next(filter(None, (self._serves(count, variant) for variant in variants)), None)
        return better and self._raise(better, math.inf, _RESOLUTION**2)

    def _raise(self, served: Capacity, missed: float, stride: float = _FIRST_STRIDE) -> Capacity:
        """Add conversations in growing strides until the targets are missed, and then bisect."""
        while (
            missed > math.ceil((count := served.conversations) * _RESOLUTION) + (count > 50)
            and count < _MOST_CONVERSATIONS
        ):
            count = math.ceil(count * stride) if missed == math.inf else max(int(math.sqrt(count * missed)), count + 1)
            if found := self._serves(count, served.variant):
                served, stride = found, stride**1.5
            else:
                missed = count
        return served

    def _next_split(self, variant: Variant) -> Iterator[Variant]:
        counts = self._setting.prefill_counts(self._gpus)
        larger = [count for count in counts if count > variant.prefill][max((len(counts) + 1) // 8, 1) - 1 :]
        if self._fixed_prefill is None and larger:
            yield (split := variant._replace(prefill=larger[0]))
            if not variant.prefill:  # whether a first prefill worker pays depends on the threshold
                yield from self._retuned(split, "threshold")

    def _retuned(self, variant: Variant, name: str) -> Iterator[Variant]:
        if (sticky := variant.sticky) and (variant.prefill or name != "threshold"):
            for value in [value for value in _KNOBS[name] if value != getattr(sticky, name)]:
                yield variant._replace(sticky=replace(sticky, **{name: value}))

    def _guess(self) -> int:
        """As many as the workers' time allows if nothing is computed twice, and as their caches hold."""
        setting, profile, turns, busy_s = self._setting, self._setting.profile, self._trace.turns, 0.0
        step, prompt_tokens = profile.step_time, fmean(turn.prompt_tokens for turn in turns)
        held_tokens = prompt_tokens * profile.held_share(prompt_tokens)
        batch = max(min(profile.max_num_seqs, profile.capacity_tokens / held_tokens) / 2, 1)
        for conversation in self._trace.conversations:
            cache = UnboundedCache()
            for turn in all_turns(conversation):
                busy_s += step.compute_seconds(turn.prompt_tokens - cache.compute(turn.path), turn.prompt_tokens)
                busy_s += turn.output_tokens * step.seconds(batch, batch * turn.prompt_tokens) / batch
        token_bytes = Identity(model="", weights="", layouts=profile.layouts).token_bytes
        tier_bytes = 0 if self._policy == "pool-only" else max(setting.host_bytes, setting.disk_bytes)
        held = max(profile.capacity_tokens, tier_bytes / token_bytes / profile.kv_copies) / held_tokens
        workers = self._gpus / profile.tensor_parallel_size
        return max(int(workers * min(self._cycle_s * len(turns) / busy_s, 0.8 * held)), 1)
