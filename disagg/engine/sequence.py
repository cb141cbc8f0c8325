"""A sequence, and the pieces of it that a step computes."""

import sys
from collections import abc
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from disagg.protocol.sampling import NO_TOKEN, FinishReason, Job, Logprobs, Sample
from disagg.protocol.step_time import Work

if TYPE_CHECKING:  # the simulator needs no tokenizer
    from disagg.text.constraint import Constraint


class State(Enum):
    WAITING = auto()  # holds nothing
    RESERVED = auto()  # holds blocks and a seat, while its KV arrives from elsewhere
    RUNNING = auto()
    ENDED = auto()  # its blocks go back once nothing pins them


class Sequence:
    """There is no prefill or decode phase: a step spends its budget on the gap between scheduled and known tokens.

    |------ computed ------|-- in a running step --|----- gap -----|
    0                  computed                scheduled         known = len(tokens) + unread
    """

    def __init__(self, sequence_id: str, job: Job) -> None:
        assert job.params.max_tokens is not None, "a job's parameters are settled"
        self.id = sequence_id
        self.params = job.params
        self.choice = job.choice
        self.cache_salt, self.family = job.cache_salt, job.family
        self.grammar = job.grammar
        self.constraint: Constraint | None = None  # with a grammar, it waits until this is compiled
        self.prompt_top = None if job.output else job.prompt_logprobs  # None once the first token has taken them
        self.prompt_logprobs: list[Logprobs] = []
        self.tokens = job.prompt + job.output
        self.prompt_len = len(job.prompt)
        self.max_len = self.prompt_len + job.params.max_tokens
        self.stop_tokens = frozenset(job.params.stop_token_ids or ())

        self.state = State.WAITING
        self.seat = -1  # its row in the runner's tables
        self.blocks: list[int] = []
        self.tail: list[int] = []  # pages, in a format that has them
        self.slot = -1  # that its recurrent state is written to, in a model that has one
        self.hashes: list[bytes] = []
        self.computed = 0
        self.settled = 0  # of those, the leading ones that a drafter has its KV for too
        self.scheduled = 0
        self.unread = 0  # tokens sampled on the device that the host has not seen
        self.pins = 0  # steps, copies and leases that touch its blocks
        self.published = 0  # blocks
        self.is_loading = False  # from a tier below the pool
        self.fresh = True  # no step has seen it in this seat
        self.cached_tokens = 0  # its prefix hit
        self.counted = 0  # prompt tokens that are in the statistics

    @property
    def table(self) -> list[int]:
        return self.tail + self.blocks

    @property
    def gap(self) -> int:
        known = len(self.tokens) + self.unread
        # The last token of all is never fed back.
        return known - self.scheduled if known < self.max_len and (self.constraint or not self.grammar) else 0

    def append(self, token: int) -> FinishReason | None:
        if token == NO_TOKEN:
            return "error"
        self.tokens.append(token)
        self.prompt_top = None
        if token in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.max_len else None


@dataclass(slots=True)
class Chunk:
    """Positions `start` to `start + count` of a sequence."""

    sequence: Sequence
    start: int
    count: int
    samples: bool  # it closes the gap, so its last position gives a token
    fresh: bool  # whatever the runner remembers of this seat is another's
    room: int = 0  # for drafts after its one token
    drafts: abc.Sequence[int] = ()  # from the runner. Each is computed too, and gives one more sample
    lags_from: int = sys.maxsize  # from the runner: where a drafter's KV will still be missing after this step
    slots: tuple[int, int] | None = None  # of a recurrent state: the one to read, and the one to write

    @property
    def is_stream(self) -> bool:
        """It is a token that was sampled, and more will follow it."""
        return self.samples and self.count == 1 and self.sequence.prompt_len <= self.start < self.sequence.max_len - 2


Step = list[Chunk]  # one-token chunks first


def work_of(step: Step) -> Work:
    prompts = [chunk for chunk in step if chunk.count > 1]
    streams = len(step) - len(prompts)
    work = Work(streams, streams + sum([chunk.start for chunk in step if chunk.count == 1]))
    for chunk in prompts:
        work = work.with_chunk(chunk.start, chunk.count)
    return work


@dataclass(slots=True)
class Output:
    sequence: Sequence
    position: int  # in the output
    sample: Sample
    finish_reason: FinishReason | None
