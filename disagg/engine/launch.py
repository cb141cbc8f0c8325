"""The runner's working state: what it keeps of each request, and of each step from its launch until its result.

Features that take part in a step, such as speculation and grammars, are extensions that read and add to this state.
"""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec import Struct

from disagg.engine.forward import Batch, OnScores
from disagg.engine.step import ChunkResult, Fault, NewRequest
from disagg.protocol.sampling import Sample

if TYPE_CHECKING:
    from disagg.engine.sampler import Drawn, Masks


class RequestState:
    """The runner's own copy of a request, which each chunk brings up to date."""

    def __init__(self, request_id: str, index: int, new: NewRequest) -> None:
        self.id, self.index, self.job, self.constraint = request_id, index, new.job, new.constraint
        self.params, self.prompt_len, self.max_len = new.job.params, len(new.job.prompt), new.max_len
        self.tokens: list[int] = []


class Span(Struct, gc=False):
    """One chunk on its way through the runner."""

    request: RequestState
    start: int
    count: int
    samples: bool
    is_new: bool  # whatever is remembered under its request index belongs to another request
    num_speculative_tokens: int
    drafts: Sequence[int] = ()  # tokens that are computed after its own, and are each followed by one more sample
    unsettled_from: int = sys.maxsize
    fault: Fault | None = None
    sampled: tuple[Sample, ...] = ()  # once the step has completed

    @property
    def is_decode(self) -> bool:
        """Whether it is one token that was sampled, after which the request will compute more."""
        return self.samples and self.count == 1 and self.request.prompt_len <= self.start < self.request.max_len - 2


class Row(Struct, gc=False):
    """A token to be sampled."""

    request: RequestState
    position: int
    drafts: Sequence[int]  # that come between the request's known tokens and this one


@dataclass(slots=True)
class Launch:
    spans: list[Span]
    extensions: Sequence["Extension"]
    launched_at: float = field(default_factory=time.perf_counter)
    batch: Batch = field(default_factory=Batch)
    rows: list[Row] = field(default_factory=list)
    on_scores: OnScores | None = None  # gets the logits of the batch's `scored` tokens
    masks: "Masks | None" = None
    drawn: "Drawn | None" = None
    shared_keys: int = 0
    wait_for_device: Callable[[], None] = lambda: None

    def wait(self) -> tuple[ChunkResult, ...]:
        self.wait_for_device()
        samples, row = tuple(self.drawn.read() if self.drawn else ()), 0
        for span in self.spans:
            if span.samples:
                span.sampled = samples[row : (row := row + 1 + len(span.drafts))]
        for extension in self.extensions:
            extension.on_completed(self)
        return tuple([ChunkResult(s.sampled, len(s.drafts), s.unsettled_from, s.fault) for s in self.spans])


class Extension:
    """The points at which a feature can take part in a step, in their order."""

    def before_layout(self, launch: Launch) -> None:
        """It may give the spans drafts."""

    def before_forward(self, launch: Launch) -> None:
        """The batch is laid out. It may ask for the logits of more tokens."""

    def before_sampling(self, launch: Launch) -> None:
        """The forward pass is under way. It may set masks."""

    def after_sampling(self, launch: Launch) -> None:
        """It may launch work of its own, which then belongs to this step."""

    def on_completed(self, launch: Launch) -> None:
        """The device is done. It may change what the spans have sampled."""
