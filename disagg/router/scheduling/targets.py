"""The latencies that a cluster is to hold."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from disagg.protocol.step_time import StepTime

_LONE_STEPS = 8  # the default inter-token target, in steps of a lone request on an idle worker
_FULL_STEPS = 5  # the default first-token target, in steps that are full of prompt tokens
_LEAST_TTFT_S, _LEAST_ITL_S = 0.25, 0.01  # for a tiny model, whose latency is all messages and scheduling


class Speed(Protocol):
    """How fast a worker is, according to the worker itself or to a saved profile."""

    @property
    def step_time(self) -> StepTime: ...

    @property
    def max_num_batched_tokens(self) -> int: ...


class Targets(NamedTuple):
    ttft_s: float
    itl_s: float

    @classmethod
    def derive(cls, ttft_s: float | None, itl_s: float | None, workers: Iterable[Speed]) -> "Targets":
        """Fill in missing targets from the fastest worker's speed at warm-up, which does not move with load."""
        speeds = [(info.step_time, info.max_num_batched_tokens) for info in workers]
        full_s = min(step.prompt_seconds(0, budget, budget) for step, budget in speeds)
        lone_s = min(step.seconds(1) for step, _ in speeds)
        return cls(ttft_s or max(_FULL_STEPS * full_s, _LEAST_TTFT_S), itl_s or max(_LONE_STEPS * lone_s, _LEAST_ITL_S))
