"""A request as the scheduler sees it."""

import sys
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from disagg.engine.step import Chunk, Fault, NewRequest
from disagg.kvcache.sequence import SequenceKV, TableUpdate
from disagg.protocol.sampling import NO_TOKEN, FinishReason, Job, Sample

if TYPE_CHECKING:  # the simulator needs no tokenizer
    from disagg.text.constraint import Constraint


class State(Enum):
    WAITING = auto()  # holds nothing
    RESERVED = auto()  # holds blocks and a request index, while its KV arrives from elsewhere
    RUNNING = auto()
    ENDED = auto()  # its blocks go back once nothing pins them


class Sequence:
    """There is no prefill or decode phase: a step spends its budget on the gap between scheduled and known tokens.

    |------ computed ------|-- in a running step --|----- gap -----|
    0                 kv.computed              scheduled         known = len(tokens) + unread
    """

    def __init__(
        self, sequence_id: str, job: Job, owner: object = None, *, prefill_only: bool = False, itl_target_s: float = 0.0
    ) -> None:
        """A sequence that is `prefill_only` ends with its first new token, and keeps its blocks until then."""
        assert job.params.max_tokens is not None, "a job's parameters are settled"
        self.id, self.job = sequence_id, job
        self.owner = owner  # who gets its outputs, and is to release it
        self.preemptible = not prefill_only
        self.itl_target_s = itl_target_s  # steps in which it decodes take only as much prompt as fits; 0 for no limit
        self.tokens = job.prompt + job.output
        self.prompt_len = len(job.prompt)
        self.max_len = len(self.tokens) + 1 if prefill_only else self.prompt_len + job.params.max_tokens
        self.stop_tokens = frozenset(job.params.stop_token_ids or ())
        self.grammar = job.grammar
        self.constraint: Constraint | None = None  # with a grammar, it waits until this has been compiled
        self.paced_until = sys.maxsize  # it runs only while it has no more tokens than this
        self.rank = job.rank
        needs_logits = job.prompt_logprobs is not None
        self.kv = SequenceKV(
            sequence_id,
            self.tokens,
            self.prompt_len,
            self.max_len,
            job.cache_salt,
            job.family,
            needs_logits,
            job.checkpoints,
        )

        self.state = State.WAITING
        self.index = -1  # its request index
        self.scheduled = 0
        self.unread = 0  # tokens that were sampled on the device, and that the host has not seen yet
        self.pins = 0  # the steps, copies and leases that touch its blocks
        self.is_loading = False  # its prefix hit is being lengthened from outside the pool
        self.num_sent_tokens = 0  # that the runner has. 0 if it does not know the sequence at this index
        self.num_counted = 0  # prompt tokens that are in the statistics

    @property
    def is_paced(self) -> bool:
        """Whether it waits to be let on after each token, and so takes no drafts."""
        return self.paced_until < sys.maxsize

    @property
    def gap(self) -> int:
        known = len(self.tokens) + self.unread
        # The last token of all is never fed back.
        may_run = known < self.max_len and known <= self.paced_until and (self.constraint or not self.grammar)
        return known - self.scheduled if may_run else 0

    def take_chunk(self, count: int, new_blocks: tuple[TableUpdate, ...], drafts: int) -> Chunk:
        """Schedule its next `count` positions, which pins it."""
        start, sent = self.scheduled, self.num_sent_tokens
        self.scheduled, self.num_sent_tokens = start + count, len(self.tokens)
        self.pins += 1
        if samples := self.scheduled == self.num_sent_tokens + self.unread:
            self.unread += 1
        new = None if sent else NewRequest(self.job, self.max_len, self.constraint)
        return Chunk(self.id, self.index, start, count, samples, new, tuple(self.tokens[sent:]), new_blocks, drafts)

    def restart(self) -> None:
        """Go on from the KV that is computed, as if the runner had never seen it."""
        self.scheduled, self.unread, self.num_sent_tokens = self.kv.computed, 0, 0

    def append(self, token: int) -> FinishReason | None:
        if token == NO_TOKEN:
            return "error"
        self.tokens.append(token)
        if token in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) >= self.max_len else None


@dataclass(slots=True)
class Output:
    sequence: Sequence
    position: int  # in the output
    sample: Sample
    finish_reason: FinishReason | None
    fault: Fault | None = None  # with an error that is not the worker's
