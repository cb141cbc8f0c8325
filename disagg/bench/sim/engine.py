"""A model of a worker's scheduler, which takes a run of like steps as one event.

The real scheduler costs 15 µs for each token, which is too slow for hours of conversations. This one keeps its rules:
decodes first, prompts by rank and arrival, chunks sized by the real `TimeBudget`, and a step that is scheduled while
the one before it runs. `tests/bench/test_engine_model.py` compares the two.
"""

import heapq
import math
import random
from bisect import insort
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, cast

from disagg.bench.load.segments import Path
from disagg.bench.sim.clock import Clock
from disagg.engine.chunking import TimeBudget
from disagg.protocol.identity import WorkerInfo
from disagg.protocol.sampling import Rank
from disagg.protocol.step_time import StepWork

STEP_NOISE = 0.05  # the standard deviation of a step's time, as a share of it
_DEPTH_A_RUN = 16  # a run of chunks goes at most a sixteenth deeper into its prompt, so they stay about the same size

rank_of = attrgetter("rank")


@dataclass(slots=True, eq=False)
class Sequence:
    path: Path  # of its prompt
    known: int  # tokens. While it decodes, `Engine.tokens_of` has their number
    final: int  # the number of tokens at which it ends
    rank: Rank
    itl_target_s: float
    owner: Any
    computed: int = 0
    stops: list[int] = field(default_factory=list)  # positions at which a chunk must end
    ready_at: float = 0.0
    joined_step: int = -1  # the step from which it decodes, or -1


class _Decodes(NamedTuple):
    """Stands for a decode in `TimeBudget`."""

    scheduled: int
    itl_target_s: float


@dataclass(slots=True, eq=False)
class _Run:
    began_at: float
    step_s: float
    steps: int
    decodes: int
    chunks: list[tuple[Sequence, int]]

    @property
    def ends_at(self) -> float:
        return self.began_at + self.steps * self.step_s


class Host(Protocol):
    """The rest of the worker."""

    waiting: list[Sequence]

    def admit_next(self) -> Sequence | None:
        """Admit the first that waits if it has room, and return it if it can run at once."""

    def most_steps(self, decodes: int) -> int:
        """For how many steps so many decodes have room."""

    def on_run(self, began_at: float, chunks: list[Sequence], ended: list[Sequence], decoded: int) -> None: ...


class Engine:
    def __init__(self, info: WorkerInfo, clock: Clock, host: Host, noise: float) -> None:
        self.step_time, self._budget, self._clock, self._host = info.step_time, info.max_num_batched_tokens, clock, host
        self.prompts: list[Sequence] = []  # by rank
        self.decodes: dict[Sequence, None] = {}
        self.joining: list[Sequence] = []  # they came after the next step was scheduled
        self.context = 0  # tokens, of all the decodes
        self.busy_s = 0.0
        self._itl_targets: Counter[float] = Counter()  # of the decodes
        self._steps, self._order = 0, count()
        self._endings: list[tuple[int, int, Sequence]] = []
        self._run: _Run | None = None
        self._scheduled_at = -math.inf  # when the last step began, and the next was scheduled
        self._gauss: Callable[[float, float], float] = random.Random(info.id).gauss
        self._noise = noise

    @property
    def itl_target_s(self) -> float:
        return min(self._itl_targets, default=0.0)

    def tokens_of(self, sequence: Sequence) -> int:
        if sequence.joined_step < 0:
            return sequence.known
        return min(sequence.known + self._steps + self._steps_done() - sequence.joined_step, sequence.final - 1)

    def add(self, sequence: Sequence) -> None:
        sequence.ready_at = self._clock.now
        self.joining.append(sequence)
        self.wake()

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.decodes:
            del self.decodes[sequence]
            sequence.known, sequence.joined_step = sequence.known + self._steps - sequence.joined_step, -1
            self.context -= sequence.known
            self._itl_targets[sequence.itl_target_s] -= 1
            if not self._itl_targets[sequence.itl_target_s]:
                del self._itl_targets[sequence.itl_target_s]
        for place in (self.prompts, self.joining):
            if sequence in place:
                place.remove(sequence)

    def wake(self) -> None:
        """Something has changed, so a run ends with its current step."""
        if (run := self._run) is None:
            self._launch()
        elif (steps := self._steps_done() + 1) < run.steps:
            run.steps = steps
            self._clock.at(run.ends_at, self._complete, run, steps)

    def backlog_s(self) -> float:
        """As a worker publishes it."""
        spans = [(own.computed, own.known) for own in (*self.prompts, *self.joining, *self._host.waiting)]
        beside = self._budget, len(self.decodes), self.context, self.itl_target_s
        backlog_s = sum([self.step_time.prompt_seconds(start, end, *beside) for start, end in spans if end - start > 1])
        elapsed_s = self._clock.now - self._run.began_at if self._run and self._run.chunks else 0.0
        return max(backlog_s - elapsed_s, backlog_s / 10)

    def _steps_done(self) -> int:
        return int((self._clock.now - run.began_at) / run.step_s) if (run := self._run) else 0

    def _launch(self) -> None:
        now = self._clock.now
        if self.joining:
            is_scheduled = bool(self.decodes or self.prompts)
            for sequence in [s for s in self.joining if s.ready_at <= self._scheduled_at or not is_scheduled]:
                self.joining.remove(sequence)
                self._join(sequence)
        chunks = self._pick() if self.prompts or self._host.waiting else []
        if not (decodes := len(self.decodes)) and not chunks:
            return
        steps = 1 if self.joining or len(chunks) > 1 else 2**31
        if decodes:
            while self._endings[0][2].joined_step < 0:
                heapq.heappop(self._endings)
            steps = max(min(steps, self._endings[0][0] - self._steps, self._host.most_steps(decodes)), 1)
        for sequence, tokens in chunks:
            start, end = sequence.computed, sequence.stops[0] if sequence.stops else sequence.known
            steps = min(steps, (end - start) // tokens, start // (_DEPTH_A_RUN * tokens) + 1)
        work = StepWork(decodes, self.context + decodes * (min(steps, 256) - 1) // 2)
        for sequence, tokens in chunks:
            work = work.with_chunk(sequence.computed, tokens)
        step_s = self.step_time.seconds(*work) * max(self._gauss(1, self._noise / math.sqrt(min(steps, 8))), 0.5)
        self._run = run = _Run(now, step_s, min(steps, 256), decodes, chunks)
        self._clock.at(run.ends_at, self._complete, run, run.steps)

    def _join(self, sequence: Sequence) -> None:
        if sequence.known - sequence.computed > 1 or sequence.known == sequence.path[-1][1]:
            insort(self.prompts, sequence, key=rank_of)
            return
        self.decodes[sequence], sequence.joined_step = None, self._steps
        self.context += sequence.known
        self._itl_targets[sequence.itl_target_s] += 1
        heapq.heappush(self._endings, (self._steps + sequence.final - sequence.known, next(self._order), sequence))

    def _pick(self) -> list[tuple[Sequence, int]]:
        decodes, waiting = len(self.decodes), self._host.waiting
        alike = [_Decodes(self.context // decodes - 1, self.itl_target_s)] * decodes if decodes else []
        time, budget = TimeBudget(self.step_time, cast(list[Any], alike)), self._budget - decodes
        chunks, begun, may_admit = [], self.prompts[::-1], True
        while budget > 0:
            if may_admit and waiting and not (begun and begun[-1].rank <= waiting[0].rank):
                num_waiting = len(waiting)
                if (sequence := self._host.admit_next()) is None:
                    may_admit = len(waiting) < num_waiting
                    continue
                insort(self.prompts, sequence, key=rank_of)
            elif begun:
                sequence = begun.pop()
            else:
                break
            wanted = (sequence.stops[0] if sequence.stops else sequence.known) - sequence.computed
            if tokens := time.fit(sequence.computed, min(wanted, budget)):
                chunks.append((sequence, tokens))
                time.add(sequence.computed, tokens)
            budget = budget - tokens if tokens == wanted else 0
        return chunks

    def _complete(self, run: _Run, steps: int) -> None:
        if run is not self._run or steps != run.steps:
            return  # it was cut short
        self._steps, self._scheduled_at = self._steps + steps, self._clock.now - run.step_s
        self.context += steps * len(self.decodes)
        self.busy_s += steps * run.step_s
        decoded, ended, advanced = steps * len(self.decodes), [], []
        while self._endings and self._endings[0][0] <= self._steps:
            step, _, sequence = heapq.heappop(self._endings)
            if sequence.joined_step >= 0 and sequence.known + step - sequence.joined_step == sequence.final:
                self.remove(sequence)
                ended.append(sequence)
        for sequence, tokens in run.chunks:
            if sequence in self.prompts:
                sequence.computed += steps * tokens
                advanced.append(sequence)
                if sequence.computed == sequence.known:
                    self.prompts.remove(sequence)
                    sequence.known += 1
                    if sequence.known < sequence.final:
                        self._join(sequence)
                    else:
                        ended.append(sequence)
        run.began_at, began_at, run.steps = self._clock.now, run.began_at, 0  # so that `wake` leaves it to this call
        self._host.on_run(began_at, advanced, ended, decoded)
        self._run = None
        self._launch()
