"""Continuous batching over a paged pool. Plain Python, with no tensors, I/O or clock."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Protocol

from disagg.engine.sequence import Chunk, Output, Sequence, State, Step, work_of
from disagg.engine.speculation.draft_length import Governor
from disagg.engine.states import States, seats_for
from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.hashing import chain_root, extend_chain
from disagg.protocol.paging import Paging
from disagg.protocol.sampling import NO_TOKEN, Sample
from disagg.protocol.step_time import LEAST_CHUNK, StepTime

_SHARED_STEPS = 8  # in a step this many times the shortest, sharing it saves a prompt less than it delays the first


class Below(Protocol):
    """The tiers that may have blocks which the pool has not."""

    def load(self, hashes: list[bytes], blocks: list[int], start: int, done: Callable[[int], None]) -> bool:
        """Whether it will try. If so it calls `done` later, with how many of the first it has filled in."""

    def forget(self, hashes: list[bytes]) -> None: ...


class Scheduler:
    """`schedule` may run ahead of `complete`, so that the next step is ready while this one runs."""

    def __init__(
        self,
        *,
        num_blocks: int,
        paging: Paging,
        max_num_seqs: int,
        token_budget: int,
        fingerprint: str,
        prefix_caching: bool = True,
        governor: Governor | None = None,
        num_slots: int = 0,
    ) -> None:
        self.paging, self.block_size = paging, paging.size
        self.token_budget, self.governor = token_budget, governor
        self.step_time: StepTime | None = None
        self.step_target_s = 0.0  # with both, a step that has streams in it takes only as much prompt as fits
        self.compile: Callable[[Sequence], None] = lambda sequence: None  # is to give it its constraint, in time
        self.below: Below | None = None
        self.computed_hashes: deque[bytes] = deque(maxlen=num_blocks)  # the latest, for whoever takes them
        self.prompt_tokens: Counter[str] = Counter()  # by where their KV came from
        self.preemptions = 0
        self._num_blocks, self._num_slots = num_blocks, num_slots
        self.max_num_seqs = min(max_num_seqs, seats_for(num_slots)) if num_slots else max_num_seqs
        self._fingerprint = fingerprint
        self._prefix_caching = prefix_caching
        self.reset()

    def reset(self) -> None:
        self.pool = BlockPool(self._num_blocks)
        self.states = States(self._num_slots, self.paging) if self._num_slots else None
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.in_flight: deque[Step] = deque()
        self._suspects: dict[Sequence, None] = {}  # they were in a step that raised
        self._seated: dict[Sequence, None] = {}
        self._seats = list(reversed(range(self.max_num_seqs)))

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self.in_flight)

    @property
    def capacity_tokens(self) -> int:
        return self.paging.capacity(self._num_blocks)

    @property
    def sequences(self) -> list[Sequence]:
        """All that wait, are reserved or run."""
        return [*self._seated, *self.waiting]

    def prompts_in_hand(self) -> list[tuple[int, int]]:
        """The positions that are still to be computed, but for each stream's latest."""
        spans = [(sequence.computed, len(sequence.tokens)) for sequence in self.running]
        spans += [(self.paging.tokens_in(len(self._prefix_hit(s)[0])), len(s.tokens)) for s in self.waiting]
        return [(start, end) for start, end in spans if end - start > 1]

    def can_ever_hold(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) < sequence.max_len <= self.capacity_tokens + 1

    def submit(self, sequence: Sequence) -> None:
        """Run it when there is room."""
        assert self.can_ever_hold(sequence)
        self.waiting.append(sequence)

    def reserve(self, sequence: Sequence) -> bool:
        """Take a seat and blocks for it now, or nothing. Follow with `run`, `commit` or `release`."""
        assert self.can_ever_hold(sequence)
        # Whatever waits here was preempted, and came first.
        return not self.waiting and self._admit(sequence)

    def top_up(self, sequence: Sequence, then: Callable[[], None]) -> None:
        """Add to a reserved sequence's prefix hit from the tiers. `then` follows, now or later, unless it has ended."""
        hashes = self._reusable(sequence)[sequence.published :] if self.below else []

        def on_loaded(count: int) -> None:
            sequence.is_loading = False
            self.unpin(sequence)
            if sequence.state is State.RESERVED:
                self._take_hit(sequence, sequence.published + count)
                then()

        blocks = sequence.blocks[sequence.published : sequence.published + len(hashes)]
        if self.below and hashes and self.below.load(hashes, blocks, sequence.computed, on_loaded):
            sequence.is_loading = True
            self.pin(sequence)
        else:
            then()

    def run(self, sequence: Sequence) -> None:
        """Compute here what a reserved sequence lacks."""
        assert sequence.state is State.RESERVED and not sequence.pins, "a block would have two writers"
        self._start(sequence)

    def commit(self, sequence: Sequence, sample: Sample) -> Output:
        """The KV that a reserved sequence lacked has been copied in, and `sample` is its next token."""
        self.run(sequence)
        sequence.scheduled = len(sequence.tokens)
        self._advance(sequence, sequence.scheduled, "transferred")
        return self._emit(sequence, sample)

    def release(self, sequence: Sequence) -> None:
        """The one way out, from any state, any number of times."""
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        elif sequence.state is not State.ENDED:
            self._unseat(sequence)
        sequence.state = State.ENDED
        if not sequence.pins:
            self._drop_blocks(sequence)

    def pin(self, sequence: Sequence) -> None:
        """Keep its blocks from being reused, even after it ends, until `unpin`."""
        sequence.pins += 1

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        if sequence.state is State.ENDED and not sequence.pins:
            self._drop_blocks(sequence)

    def schedule(self) -> Step:
        """The next step, which is empty when nothing can run until something completes or arrives."""
        if not self._grow_running():
            return []
        # Drafts follow from tokens that the host has seen, so a step that has some overlaps with no other.
        running, width = len(self.running), self._draft_width()
        if width and self.in_flight:
            return []
        if step := self._fill_with_suspect() if self._suspects else self._fill():
            self.in_flight.append(step)
        if width and len(self.running) == running:  # or else a prompt has joined
            for chunk in step:
                chunk.room = self._room_for_drafts(chunk, width)
        return step

    def complete(self, step: Step, samples: Iterable[Sample]) -> list[Output]:
        """The oldest step has finished on the device. A chunk that samples has one, and one more for each draft."""
        assert step is self.in_flight[0]
        self.in_flight.popleft()
        outputs: list[Output] = []
        drawn, verified = iter(samples), []
        for chunk in step:
            sequence, end = chunk.sequence, chunk.start + chunk.count
            sample = next(drawn) if chunk.samples else None
            later = list(islice(drawn, len(chunk.drafts))) if chunk.drafts else ()
            if sequence.state is State.RUNNING:
                self._advance(sequence, end, "computed", chunk.lags_from)
                if sample is not None:
                    sequence.unread -= 1
                    self._suspects.pop(sequence, None)
                    outputs.append(self._emit(sequence, sample))
                if chunk.room:
                    outputs += self._verify(chunk, later)
                    verified.append((chunk.room, len(chunk.drafts), sequence.computed - end))
            self.unpin(sequence)
        if self.governor and verified:
            self.governor.on_verified(verified)
        return outputs

    def fail(self) -> list[Output]:
        """A step raised, and all in flight are void. Their sequences run alone next, so only the culprit ends."""
        involved = [chunk.sequence for step in self.in_flight for chunk in step]
        self.in_flight.clear()
        for sequence in involved:
            self.unpin(sequence)
            if sequence.state is State.RUNNING:
                sequence.computed = sequence.settled
                if self.states:  # which a void step may have changed in part
                    self.states.restart(sequence)
                    sequence.computed = 0
                elif self.paging.tail:  # whose pages a void step may have gone on to fill with the next block's tokens
                    sequence.computed -= sequence.computed % self.block_size
                sequence.scheduled, sequence.unread, sequence.fresh = sequence.computed, 0, True
                self._suspects[sequence] = None
        alone = len(set(involved)) == 1 and involved[0].state is State.RUNNING
        return [self._emit(involved[0], Sample(NO_TOKEN))] if alone else []

    def _draft_width(self) -> int:
        """None beside a prompt, whose step is bound by arithmetic already."""
        if self.governor is None or self._suspects or any(sequence.gap > 1 for sequence in self.running):
            return 0
        contexts = [sequence.scheduled + 1 for sequence in self.running if sequence.gap]
        return self.governor.width(len(contexts), sum(contexts)) if contexts else 0

    def _room_for_drafts(self, chunk: Chunk, width: int) -> int:
        sequence, size = chunk.sequence, self.block_size
        if not chunk.is_stream:
            return 0
        last = min(chunk.start + width, sequence.max_len - 2)
        if self.paging.tail:  # a block's last token packs it for good, so that one must not be a draft
            last = min(last, (chunk.start + 1) // size * size + size - 2)
        if self.states:
            last = min(last, self.states.next_save(sequence, chunk.start + 1) - 1)
        if (lacking := self.paging.spanning(last + 1) - len(sequence.blocks)) > 0:
            sequence.blocks += self.pool.take(lacking) or []  # nobody is preempted for a guess
        return min(last, self.paging.tokens_in(len(sequence.blocks)) - 1) - chunk.start

    def _verify(self, chunk: Chunk, samples: Iterable[Sample]) -> list[Output]:
        """A draft holds if it is the token that was just drawn. Then its KV is right, and so is the sample after it."""
        sequence, outputs = chunk.sequence, []
        for draft, sample in zip(chunk.drafts, samples, strict=True):
            if sequence.state is not State.RUNNING or draft != sequence.tokens[-1]:
                break
            sequence.scheduled += 1
            self._advance(sequence, sequence.scheduled, "computed", chunk.lags_from)
            outputs.append(self._emit(sequence, sample))
        return outputs

    def _fill_with_suspect(self) -> Step:
        sequence = next(iter(self._suspects))
        count = min(self._uncut(sequence, sequence.gap), self.token_budget)
        return [] if self.in_flight else [self._chunk(sequence, count, sequence.gap)]

    def _fill(self) -> Step:
        # Streams first, so that a long prompt cannot take the whole budget from them.
        gaps = [(sequence, sequence.gap) for sequence in self.running]
        step = [self._chunk(sequence, 1, gap) for sequence, gap in [g for g in gaps if g[1] == 1][: self.token_budget]]
        budget = self.token_budget - len(step)
        prompts = deque(pair for pair in gaps if pair[1] > 1)
        streams = len(step)
        while budget:
            if prompts:
                sequence, gap = prompts.popleft()
            elif self.waiting and self._admit(self.waiting[0]):
                sequence = self.waiting.popleft()
                self.top_up(sequence, partial(self._start, sequence))
                gap = 0 if sequence.is_loading else sequence.gap
            else:
                break
            wanted = self._uncut(sequence, gap)
            if count := self._time_for(step, streams, sequence.scheduled, min(wanted, budget)):
                step.append(self._chunk(sequence, count, gap))
            budget = budget - count if count == wanted else 0
        return step

    def _uncut(self, sequence: Sequence, gap: int) -> int:
        return self.states.until_stop(sequence, gap) if self.states else gap

    def _time_for(self, step: Step, streams: int, start: int, most: int) -> int:
        """How much of a prompt may join a step, whose other chunks each wait for a token from it."""
        if self.step_time is None or not step or (streams and not self.step_target_s):
            return most
        work, target_s = work_of(step), self.step_target_s if streams else _SHARED_STEPS * self.step_time.seconds(1)
        owed = min(LEAST_CHUNK - (work.tokens - streams), most)
        return max(self.step_time.chunk_within(target_s, work, start, most), owed)

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        if sequence.prompt_top is not None:  # which needs the logits of every position
            return []
        # The last token must be computed even on a full hit: its logits give the next output.
        return self.hashes(sequence)[: self.paging.whole(len(sequence.tokens) - 1)]

    def _prefix_hit(self, sequence: Sequence) -> tuple[list[int], int]:
        """And how many blocks were found, of which a recurrent model may use fewer."""
        found = self.pool.longest_prefix(hashes := self._reusable(sequence))
        hit = found[: self.states.usable(hashes, len(found))] if self.states else found
        return hit if len(hit) > self.paging.lead else [], len(found)

    def _admit(self, sequence: Sequence) -> bool:
        if not self._seats:
            return False
        known, (hit, found) = len(sequence.tokens), self._prefix_hit(sequence)
        if self.states and not self.states.admit(sequence, self._reusable(sequence), found, len(hit)):
            return False
        # The whole prompt and a block to go on with, but never more than it can use.
        wanted = self.paging.spanning(min(known + self.block_size, sequence.max_len - 1))
        if (blocks := self.pool.take(wanted - len(hit) + self.paging.tail, shared=hit)) is None:
            self._drop_blocks(sequence)
            return False
        sequence.state, sequence.seat, sequence.fresh = State.RESERVED, self._seats.pop(), True
        sequence.blocks, sequence.tail = blocks[:wanted], blocks[wanted:]
        sequence.published, self._seated[sequence] = len(hit), None
        if sequence.choice and known == sequence.prompt_len and len(hit) == len(self._reusable(sequence)):
            sequence.counted = known  # by the request's first choice, whose blocks these are
        self._take_hit(sequence, len(hit))
        if sequence.grammar and not sequence.constraint:
            self.compile(sequence)
        return True

    def _take_hit(self, sequence: Sequence, blocks: int) -> None:
        sequence.scheduled = sequence.cached_tokens = self.paging.tokens_in(blocks)
        self._advance(sequence, sequence.scheduled, "cached")

    def _start(self, sequence: Sequence) -> None:
        sequence.state = State.RUNNING
        self.running[sequence] = None

    def _grow_running(self) -> bool:
        """Give every running sequence a slot for its next token, preempting the youngest where that takes it."""
        size, lead = self.block_size, self.paging.lead
        for sequence in [s for s in self.running if s.scheduled >= (len(s.blocks) - lead) * size and s.gap]:
            while sequence.state is State.RUNNING:
                if (blocks := self.pool.take(1)) is not None:
                    sequence.blocks += blocks
                    break
                if self.in_flight:
                    # A victim's blocks are of no use until that step is done, and the step may free others.
                    return False
                self._preempt(next(reversed(self.running)))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        assert not sequence.pins, "a leased sequence never grows, so it is never in a pool that preempts"
        self._unseat(sequence)
        self._drop_blocks(sequence)
        sequence.state = State.WAITING
        sequence.computed = sequence.scheduled = 0
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _chunk(self, sequence: Sequence, count: int, gap: int) -> Chunk:
        chunk = Chunk(sequence, sequence.scheduled, count, count == gap, sequence.fresh)
        sequence.scheduled += count
        sequence.unread += chunk.samples
        sequence.fresh = False
        sequence.pins += 1
        if self.states:
            self.states.assign(chunk)
        return chunk

    def _advance(self, sequence: Sequence, computed: int, source: str, lags_from: int = sys.maxsize) -> None:
        sequence.computed, sequence.settled = computed, min(computed, lags_from)
        if sequence.counted < sequence.prompt_len and computed > sequence.counted:
            counted = min(computed, sequence.prompt_len)
            self.prompt_tokens[source] += counted - sequence.counted
            sequence.counted = counted
        full = self.paging.whole(sequence.settled)
        if self.paging.behind:
            full = min(full, self.paging.hashed(len(sequence.tokens)))
        if full > sequence.published:
            hashes = self.hashes(sequence)[sequence.published : full]
            for index, block_hash in enumerate(hashes, sequence.published):
                self.pool.publish(sequence.blocks[index], block_hash)
            self.computed_hashes += hashes if source == "computed" else ()
            sequence.published = full
        if self.states:
            self.states.on_advance(sequence)

    def _emit(self, sequence: Sequence, sample: Sample) -> Output:
        position = len(sequence.tokens) - sequence.prompt_len
        finish_reason = sequence.append(sample.token)
        if finish_reason == "error":
            self.pool.withdraw(sequence.blocks)
            for other in (self.below, self.states):
                if other and sequence.hashes:
                    other.forget(sequence.hashes)
        if finish_reason:
            self.release(sequence)
        return Output(sequence, position, sample, finish_reason)

    def hashes(self, sequence: Sequence) -> list[bytes]:
        """One for each of its whole blocks."""
        if self._prefix_caching or sequence.family:
            root = chain_root(self._fingerprint, sequence.cache_salt if self._prefix_caching else sequence.family)
            extend_chain(sequence.hashes, root, sequence.tokens, self.paging)
        return sequence.hashes

    def _unseat(self, sequence: Sequence) -> None:
        self.running.pop(sequence, None)
        self._suspects.pop(sequence, None)
        del self._seated[sequence]
        self._seats.append(sequence.seat)

    def _drop_blocks(self, sequence: Sequence) -> None:
        self.pool.give_back(sequence.table)
        sequence.blocks, sequence.tail = [], []
        if self.states:
            self.states.drop(sequence)
