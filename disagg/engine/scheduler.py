"""Continuous batching over a paged KV cache. Plain Python, with no tensors, I/O or clock."""

from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple, Protocol

from disagg.engine.chunking import TimeBudget
from disagg.engine.sequence import Output, Sequence, State
from disagg.engine.speculation.draft_length import DraftLengthController
from disagg.engine.step import Chunk, Fault, Step, StepResult
from disagg.kvcache.manager import KVCacheManager
from disagg.kvcache.sequence import SequenceKV
from disagg.protocol.sampling import NO_TOKEN, Sample
from disagg.protocol.step_time import StepTime

_rank = attrgetter("rank")


class PrefixSource(Protocol):
    """Somewhere outside the pool that may lengthen a prefix hit."""

    def load(self, kv: SequenceKV, done: Callable[[], None]) -> bool:
        """Return whether it will try. If so it calls `done` later, when it writes no more."""

    def forget(self, keys: list[bytes]) -> None: ...


class InFlight(NamedTuple):
    step: Step
    sequences: list[Sequence]  # one for each chunk


class Scheduler:
    """`schedule` may run ahead of `complete`, so that the next step is ready while this one runs."""

    def __init__(
        self,
        cache: KVCacheManager,
        *,
        max_num_seqs: int,
        token_budget: int,
        step_time: Callable[[], StepTime | None] = lambda: None,
        draft_length: DraftLengthController | None = None,
        prefix_source: PrefixSource | None = None,
        on_admit: Callable[[Sequence], None] = lambda sequence: None,
    ) -> None:
        self.cache, self.token_budget, self.step_time, self.draft_length = cache, token_budget, step_time, draft_length
        self.max_num_seqs = cache.most_sequences(max_num_seqs)
        self._prefix_source, self._on_admit = prefix_source, on_admit
        self.waiting: deque[Sequence] = deque()  # by rank, and then in order of arrival
        self.admitted: dict[Sequence, None] = {}  # reserved or running
        self.running: dict[Sequence, None] = {}  # oldest first
        self.in_flight: deque[InFlight] = deque()
        self.prompt_tokens: Counter[str] = Counter()  # by where their KV came from
        self.cached_tokens: Counter[str] = Counter()  # those of them that were cached, by tier
        self.preemptions = 0
        self._suspects: dict[Sequence, None] = {}  # they were in a step that raised
        self._free_indices = list(reversed(range(self.max_num_seqs)))

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self.in_flight)

    def can_ever_hold(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) < sequence.max_len <= self.cache.longest_sequence + 1

    def submit(self, sequence: Sequence) -> None:
        """Run the sequence when there is room for it."""
        assert self.can_ever_hold(sequence)
        if self.waiting and self.waiting[-1].rank > sequence.rank:
            insort(self.waiting, sequence, key=_rank)
        else:
            self.waiting.append(sequence)

    def reserve(self, sequence: Sequence) -> bool:
        """Admit the sequence now, or not at all. Follow with `run`, `commit` or `release`."""
        assert self.can_ever_hold(sequence)
        return (not self.waiting or sequence.rank < self.waiting[0].rank) and self._admit(sequence)

    def load_prefix(self, sequence: Sequence, then: Callable[[], None]) -> None:
        """Try to lengthen a reserved sequence's prefix hit. Call `then` afterwards, unless the sequence has ended."""

        def on_loaded() -> None:
            sequence.is_loading = False
            self.unpin(sequence)
            if sequence.state is State.RESERVED:
                self._take_hit(sequence)
                then()

        if self._prefix_source and self._prefix_source.load(sequence.kv, on_loaded):
            sequence.is_loading = True
            self.pin(sequence)
        else:
            then()

    def run(self, sequence: Sequence) -> None:
        """Compute on this worker what a reserved sequence lacks."""
        assert sequence.state is State.RESERVED and not sequence.pins, "a block would have two writers"
        self._start(sequence)

    def commit(self, sequence: Sequence, sample: Sample) -> Output:
        """Run a reserved sequence whose missing KV has been copied in. `sample` is its next token."""
        self.run(sequence)
        self.cache.commit(sequence.kv)
        sequence.restart()
        self._count_prompt(sequence, "transferred")
        return self._emit(sequence, sample)

    def release(self, sequence: Sequence) -> None:
        """End the sequence. This is the one way out, from any state, and it may be called again."""
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        elif sequence.state is not State.ENDED:
            self._dismiss(sequence)
        sequence.state, sequence.kv.source = State.ENDED, None
        if not sequence.pins:
            self.cache.free(sequence.kv)

    def pin(self, sequence: Sequence) -> None:
        """Keep the sequence's blocks from being reused until `unpin`, even if it ends."""
        sequence.pins += 1

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if sequence.state is State.ENDED and not sequence.pins:
            self.cache.free(sequence.kv)

    def schedule(self) -> Step:
        """The next step, which is empty when nothing can run until something completes or arrives."""
        if not self._grow_running():
            return ()
        drafts = self.draft_length.for_next_step(self.running) if self.draft_length and not self._suspects else 0
        # Drafts follow from tokens that the host has seen, and a suspect runs alone, so neither overlaps another step.
        if (drafts or self._suspects) and self.in_flight:
            return ()
        num_running = len(self.running)
        counts = self._pick_suspect() if self._suspects else self._pick()
        if len(self.running) > num_running:  # a prompt has joined, and its step is bound by arithmetic already
            drafts = 0
        if step := tuple([self._chunk(sequence, count, drafts) for sequence, count in counts.items()]):
            self.in_flight.append(InFlight(step, list(counts)))
        return step

    def complete(self, result: StepResult) -> list[Output]:
        """Take in the result of the oldest step in flight."""
        (step, sequences), outputs = self.in_flight.popleft(), []
        for sequence, chunk, own in zip(sequences, step, result.chunks, strict=True):
            if sequence.state is State.RUNNING:
                self.cache.advance(sequence.kv, end := chunk.start + chunk.count, own.unsettled_from)
                if sequence.num_counted < sequence.prompt_len:
                    self._count_prompt(sequence, "computed")
                if own.samples:
                    sequence.unread -= 1
                    self._suspects.pop(sequence, None)
                    outputs.append(self._emit(sequence, own.samples[0], own.fault))
                for sample in own.samples[1:]:  # each follows an accepted draft, whose KV the step has written too
                    if sequence.state is State.RUNNING:
                        sequence.scheduled = end = end + 1
                        self.cache.advance(sequence.kv, end, own.unsettled_from)
                        outputs.append(self._emit(sequence, sample, own.fault))
            self.unpin(sequence)
        if self.draft_length:
            self.draft_length.observe(step, result)
        return outputs

    def fail(self) -> list[Output]:
        """Void the steps in flight, after one has raised. Their sequences run alone next, so only the culprit ends."""
        involved = [sequence for flight in self.in_flight for sequence in flight.sequences]
        self.in_flight.clear()
        for sequence in involved:
            self.unpin(sequence)
            if sequence.state is State.RUNNING:
                self.cache.rewind(sequence.kv)
                sequence.restart()
                self._suspects[sequence] = None
        alone = len(set(involved)) == 1 and involved[0].state is State.RUNNING
        return [self._emit(involved[0], Sample(NO_TOKEN))] if alone else []

    def _grow_running(self) -> bool:
        """Give every running sequence room for its next token. If need be, preempt the youngest of the worst rank."""
        for sequence in [s for s in self.running if s.scheduled >= s.kv.capacity and s.gap]:
            end = sequence.scheduled + 1
            while sequence.state is State.RUNNING and self.cache.grow(sequence.kv, end) < end:
                # A victim's blocks are of no use until the step in flight is done, and others may be free by then.
                if self.in_flight or self.cache.is_freeing:
                    return False
                self._preempt(max([victim for victim in reversed(self.running) if victim.preemptible], key=_rank))
        return True

    def _pick(self) -> dict[Sequence, int]:
        """How many tokens each sequence gets. Decodes come first, so that a long prompt cannot starve them."""
        gaps = [(sequence, sequence.gap) for sequence in self.running]
        counts = dict([pair for pair in gaps if pair[1] == 1][: self.token_budget])
        prompts = deque(sorted([sequence for sequence, gap in gaps if gap > 1], key=_rank))
        if not (prompts or self.waiting):
            return counts
        budget, time = self.token_budget - len(counts), TimeBudget(self.step_time(), list(counts))
        while budget and (sequence := self._next_prompt(prompts)):
            start, gap = sequence.scheduled, 0 if sequence.is_loading else sequence.gap
            wanted = self.cache.chunk_end(sequence.kv, start, start + gap) - start
            if count := self.cache.grow(sequence.kv, start + time.fit(start, min(wanted, budget))) - start:
                counts[sequence] = count
                time.add(start, count)
            budget = budget - count if count == wanted else 0
        return counts

    def _pick_suspect(self) -> dict[Sequence, int]:
        sequence = next(iter(self._suspects))
        start = sequence.scheduled
        end = self.cache.chunk_end(sequence.kv, start, start + min(sequence.gap, self.token_budget))
        return {sequence: self.cache.grow(sequence.kv, end) - start}

    def _chunk(self, sequence: Sequence, count: int, drafts: int) -> Chunk:
        kv, start = sequence.kv, sequence.scheduled
        may_draft = drafts and start >= kv.prompt_len and not sequence.is_paced
        drafts = self.cache.begin_chunk(kv, start, drafts if may_draft else 0)
        return sequence.take_chunk(count, self.cache.take_updates(kv) if kv.has_updates else (), drafts)

    def _next_prompt(self, prompts: deque[Sequence]) -> Sequence | None:
        """The next of the prompts that have begun, unless a waiting one of a better rank has room."""
        is_due = self.waiting and not (prompts and prompts[0].rank <= self.waiting[0].rank)
        if not (is_due and self._admit(self.waiting[0])):
            return prompts.popleft() if prompts else None
        sequence = self.waiting.popleft()
        self.load_prefix(sequence, partial(self._start, sequence))
        return sequence

    def _admit(self, sequence: Sequence) -> bool:
        if not (self._free_indices and self.cache.admit(kv := sequence.kv)):
            return False
        sequence.state, sequence.index, self.admitted[sequence] = State.RESERVED, self._free_indices.pop(), None
        is_full_hit = kv.num_published == self.cache.reusable_blocks(kv)
        if sequence.job.choice and len(sequence.tokens) == sequence.prompt_len and is_full_hit:
            sequence.num_counted = sequence.prompt_len  # by the request's first choice, whose blocks these are
        self._take_hit(sequence)
        self._on_admit(sequence)
        return True

    def _take_hit(self, sequence: Sequence) -> None:
        sequence.restart()
        start = 0
        for tier, count in sequence.kv.cached_by_tier.items():
            new = min(start + count, sequence.prompt_len) - max(start, sequence.num_counted)
            self.cached_tokens[tier] += max(new, 0)
            start += count
        self._count_prompt(sequence, "cached")

    def _count_prompt(self, sequence: Sequence, source: str) -> None:
        if (new := min(sequence.kv.computed, sequence.prompt_len) - sequence.num_counted) > 0:
            self.prompt_tokens[source] += new
            sequence.num_counted += new

    def _start(self, sequence: Sequence) -> None:
        sequence.state, self.running[sequence] = State.RUNNING, None

    def _preempt(self, sequence: Sequence) -> None:
        assert not sequence.pins, "only a step pins a sequence that may be preempted, and none is in flight"
        self._dismiss(sequence)
        self.cache.free(sequence.kv)
        sequence.state, sequence.scheduled = State.WAITING, 0
        self.waiting.insert(bisect_left(self.waiting, sequence.rank, key=_rank), sequence)
        self.preemptions += 1

    def _emit(self, sequence: Sequence, sample: Sample, fault: Fault | None = None) -> Output:
        position = len(sequence.tokens) - sequence.prompt_len
        finish_reason = sequence.append(sample.token)
        if finish_reason != "error":
            fault = None
        elif not fault and (keys := self.cache.withdraw(sequence.kv)) and self._prefix_source:
            self._prefix_source.forget(keys)
        if finish_reason:
            self.release(sequence)
        return Output(sequence, position, sample, finish_reason, fault)

    def _dismiss(self, sequence: Sequence) -> None:
        self.running.pop(sequence, None)
        self._suspects.pop(sequence, None)
        del self.admitted[sequence]
        self._free_indices.append(sequence.index)
