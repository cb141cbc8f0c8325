"""The latencies that a cluster is to hold."""

from collections.abc import Collection
from typing import NamedTuple

from disagg.protocol.step_time import Speed

_LONE_STEPS = 8  # the default inter-token target, in steps of a lone request on an idle worker
_FULL_STEPS = 5  # the default first-token target, in steps that are full of prompt tokens
_LEAST_TTFT_S, _LEAST_ITL_S = 0.25, 0.01  # for a tiny model, whose latency is all messages and scheduling


class Targets(NamedTuple):
    ttft_s: float
    itl_s: float

    @classmethod
    def derive(cls, ttft_s: float | None, itl_s: float | None, speeds: Collection[Speed]) -> "Targets":
        """Fill in missing targets from the fastest worker's speed."""
        full_s, lone_s = min(speed.full_step_s for speed in speeds), min(speed.lone_step_s for speed in speeds)
        return cls(ttft_s or max(_FULL_STEPS * full_s, _LEAST_TTFT_S), itl_s or max(_LONE_STEPS * lone_s, _LEAST_ITL_S))

    def describe(self, given_ttft_s: float | None, given_itl_s: float | None) -> str:
        unset = [flag for flag, given in (("--ttft-target", given_ttft_s), ("--itl-target", given_itl_s)) if not given]
        source = f", from the workers' measured speed unless you set {' and '.join(unset)}" if unset else ""
        return f"the targets are {self.ttft_s:.3g} s to the first token and {self.itl_s:.3g} s between tokens{source}"
