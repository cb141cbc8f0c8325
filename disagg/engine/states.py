"""The slots of a hybrid model's recurrent state. Plain Python, with no tensors, I/O or clock.

A state is *saved* by leaving its slot behind: the next chunk reads that one and writes another, so nothing is copied.
It goes by the hash of the block that ends there, and a prefix hit is valid only where there is one.

    tokens    |-- shared with others --|-------- the rest of the prompt -------|--|---- the reply ----|--|
    saved                              ^ where the pool's blocks ended         ^ its last block       ^ the latest
"""

from dataclasses import dataclass, field

from disagg.engine.sequence import Chunk, Sequence
from disagg.kvcache.blocks import BlockPool
from disagg.protocol.paging import Paging, blocks_for

LEAST_GAP = 128  # tokens. Fewer are recomputed sooner than the step that a save cuts off


def seats_for(slots: int) -> int:
    """The others are for saved states."""
    return slots * 3 // 4


@dataclass(slots=True)
class _Holding:
    stops: list[int]  # in its prompt, where a chunk is to end
    due: int  # in its reply, from where a block's edge will do
    left: list[tuple[int, int]]  # the position and slot of saved states that it still holds
    latest: list[bytes] = field(default_factory=list)  # of those in its reply, the one that is kept


class States:
    def __init__(self, slots: int, paging: Paging) -> None:
        self.pool, self._paging = BlockPool(slots), paging
        self._spare = slots - seats_for(slots)
        self._holdings: dict[Sequence, _Holding] = {}

    def usable(self, hashes: list[bytes], found: int) -> int:
        """How many of the blocks that were found make a hit."""
        saved = self.pool.hashes
        return next((blocks for blocks in range(found, 0, -1) if hashes[blocks - 1] in saved), 0)

    def admit(self, sequence: Sequence, hashes: list[bytes], found: int, hit: int) -> bool:
        """`hashes` are of all the blocks that it could have reused."""
        if (slots := self.pool.take(1, self.pool.longest_prefix(hashes[:hit][-1:]))) is None:
            return False
        stops = [start := self._paging.tokens_in(hit)]
        for stop in map(self._paging.tokens_in, (found, len(hashes))):
            stops += [stop] if stop - stops[-1] >= LEAST_GAP else []
        sequence.slot, due = slots.pop(), max(len(sequence.tokens), LEAST_GAP)
        self._holdings[sequence] = _Holding(stops[1:], due, [(start, slot) for slot in slots])
        return True

    def until_stop(self, sequence: Sequence, gap: int) -> int:
        return min(
            [gap, *(stop - sequence.scheduled for stop in self._holdings[sequence].stops if stop > sequence.scheduled)]
        )

    def next_save(self, sequence: Sequence, start: int) -> int:
        """In its reply, from `start` on. Drafts are not to pass it."""
        size, due = self._paging.size, max(start, self._holdings[sequence].due)
        return blocks_for(due, size) * size if sequence.hashes else sequence.max_len

    def assign(self, chunk: Chunk) -> None:
        sequence, start = chunk.sequence, chunk.start
        holding, read = self._holdings[sequence], sequence.slot
        in_reply = start == self.next_save(sequence, start)
        if holding.left and holding.left[-1][0] == start:
            read = holding.left[-1][1]
        elif (in_reply or start in holding.stops) and (taken := self._take_spare()):
            holding.left.append((start, read))
            holding.due, sequence.slot = start + LEAST_GAP if in_reply else holding.due, taken[0]
        chunk.slots = read, sequence.slot

    def on_advance(self, sequence: Sequence) -> None:
        """A state is final once the chunk that reads it is complete, since that one first adds accepted drafts."""
        holding = self._holdings[sequence]
        while holding.left and (position := holding.left[0][0]) < sequence.computed:
            if (blocks := self._paging.whole(position)) > sequence.published:
                return
            _, slot = holding.left.pop(0)
            block_hash = sequence.hashes[blocks - 1]
            if position >= sequence.prompt_len and block_hash not in self.pool.hashes:
                self.forget(holding.latest)
                holding.latest = [block_hash]
            self.pool.publish(slot, block_hash)
            self.pool.give_back([slot])

    def restart(self, sequence: Sequence) -> None:
        """It is to be computed again from its first token."""
        holding = self._holdings[sequence]
        self.pool.give_back([slot for _, slot in holding.left])
        holding.left, holding.due = [], max(holding.due, len(sequence.tokens))

    def forget(self, hashes: list[bytes]) -> None:
        self.pool.withdraw([stamp.block for stamp in self.pool.stamps(hashes)])

    def drop(self, sequence: Sequence) -> None:
        if holding := self._holdings.pop(sequence, None):
            self.pool.give_back([sequence.slot, *(slot for _, slot in holding.left)])

    def _take_spare(self) -> list[int] | None:
        """Never one that a seat may need."""
        return self.pool.take(1) if self.pool.num_held - len(self._holdings) < self._spare else None
