"""How much prompt a step has time for. Plain Python, with no tensors, I/O or clock."""

from collections.abc import Iterable

from disagg.engine.sequence import Sequence
from disagg.protocol.step_time import LEAST_CHUNK, StepTime, StepWork

# Prompts share a step until it takes this many times the shortest step. Beyond that, joining it would save a prompt
# less time than it costs the prompts that are in it.
_SHARED_STEPS = 8


def step_target_s(decodes: Iterable[Sequence]) -> float:
    """The tightest inter-token target among the sequences, or 0 if none has one."""
    return min([sequence.itl_target_s for sequence in decodes if sequence.itl_target_s], default=0.0)


class TimeBudget:
    """The predicted time of one step as it is filled: first with its decodes, and then with chunks of prompts."""

    def __init__(self, step_time: StepTime | None, decodes: list[Sequence]) -> None:
        self._step_time, self._num_decodes = step_time, len(decodes)
        self._work = StepWork(len(decodes), sum([sequence.scheduled + 1 for sequence in decodes]))
        self._target_s = step_target_s(decodes) if decodes or not step_time else _SHARED_STEPS * step_time.seconds(1)

    def fit(self, start: int, most: int) -> int:
        """How many of a prompt's tokens may join, given that every other chunk waits for the step to end."""
        if not (self._step_time and self._work.tokens and self._target_s):
            return most
        owed = min(LEAST_CHUNK - (self._work.tokens - self._num_decodes), most)
        return max(self._step_time.chunk_within(self._target_s, self._work, start, most), owed)

    def add(self, start: int, count: int) -> None:
        if count:
            self._work = self._work.with_chunk(start, count)
