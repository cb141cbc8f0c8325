"""What the scheduler hands the runner, and what it gets back. Both are immutable, so they can cross threads."""

import sys
from typing import TYPE_CHECKING

from msgspec import Struct

from disagg.kvcache.sequence import TableUpdate
from disagg.protocol.sampling import Job, Sample
from disagg.protocol.step_time import StepWork

if TYPE_CHECKING:  # the simulator needs no tokenizer
    from disagg.text.constraint import Constraint


class NewRequest(Struct, frozen=True):
    """Tells the runner that a request index has a new occupant, or that what it knew of the old one is void."""

    job: Job
    max_len: int
    constraint: "Constraint | None" = None  # the compiled grammar, which only the runner uses from now on


class Chunk(Struct, frozen=True, gc=False):
    """The positions `start` to `start + count` of one sequence, and what is new about it since its last chunk."""

    request_id: str
    request_index: int  # its row in the runner's tables
    start: int
    count: int
    samples: bool  # it reaches the last known token, so it gives the next one
    new_request: NewRequest | None = None
    new_tokens: tuple[int, ...] = ()
    new_blocks: tuple[TableUpdate, ...] = ()
    num_speculative_tokens: int = 0  # the most drafts that may follow its one token


Step = tuple[Chunk, ...]  # the decodes come first


class Fault(Struct, frozen=True):
    """Why a sequence sampled no token, when the cause lies in its request and its KV is sound."""

    reason: str
    is_final: bool  # otherwise it can go on if it is started again as a paced sequence


class ChunkResult(Struct, frozen=True, gc=False):
    samples: tuple[Sample, ...] = ()  # one if the chunk samples, and one more for each draft that was accepted
    num_drafts: int = 0
    unsettled_from: int = sys.maxsize  # some cache group still lacks the KV from this position on
    fault: Fault | None = None  # it applies only to a sample that is `NO_TOKEN`


class StepResult(Struct, frozen=True):
    chunks: tuple[ChunkResult, ...]
    seconds: float = 0.0  # since the step before it ended, leaving out any wait for requests
    shared_keys: int = 0  # of its decodes' contexts, how many were not read because another decode read them


def work_of(step: Step, shared_keys: int = 0) -> StepWork:
    decodes = [chunk.start for chunk in step if chunk.count == 1]
    work = StepWork(len(decodes), len(decodes) + sum(decodes) - shared_keys)
    for chunk in [chunk for chunk in step if chunk.count > 1]:
        work = work.with_chunk(chunk.start, chunk.count)
    return work
