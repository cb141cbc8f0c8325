"""A hybrid model's recurrent state. A block of this group is one sequence's whole state, from a pool of its own.

A sequence's table has two entries: the state that its next chunk reads, and the one that it writes. They are the same,
except when a state is *saved*, which is done by leaving its block behind, so that nothing is copied. A saved state has
the hash of the KV block that ends there, and a prefix hit is valid only where there is one.

    tokens    |-- shared with others --|-------- the rest of the prompt -------|--|---- the reply ----|--|
    saved                              ^ where the cached KV ended             ^ its last block       ^ the latest
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.groups.policy import Hit, Policy
from disagg.kvcache.layout import CacheGroup
from disagg.kvcache.sequence import SequenceKV
from disagg.protocol.layout import blocks_for

LEAST_GAP = 128  # tokens between two saves. Fewer are recomputed in less time than the extra step of a save takes


class _Saved(NamedTuple):
    position: int
    block: int


@dataclass(slots=True)
class _Holding:
    stops: list[int]  # the positions in its prompt at which a state is to be saved
    due: int  # in its reply, the next save is at the first block edge from this position on
    saved: list[_Saved]  # that it still holds
    latest: list[bytes] = field(default_factory=list)  # the hash of the one save in its reply that is kept


class RecurrentState(Policy):
    resumes_anywhere = False

    def __init__(self, group: CacheGroup, pool: BlockPool, block_size: int) -> None:
        super().__init__(group, pool, block_size)
        self._for_sequences = pool.num_blocks * 3 // 4  # the others are for saved states
        self._holdings: dict[SequenceKV, _Holding] = {}

    def first_needed(self, kv: SequenceKV, hit: int) -> int:
        return max(hit - 1, 0)

    def most_sequences(self, limit: int) -> int:
        return min(limit, self._for_sequences)

    def blocks_to_reserve(self, kv: SequenceKV, hit: int) -> int:
        return 1

    def admit(self, kv: SequenceKV, hit: Hit, reused: list[int], new: list[int]) -> None:
        stops = [start := hit.blocks * self.block_size]
        for blocks in (hit.matched, min(kv.reusable_tokens // self.block_size, len(kv.hashes))):
            if blocks * self.block_size - stops[-1] >= LEAST_GAP:
                stops.append(blocks * self.block_size)
        kv.tables[self.id] = new * 2
        self._holdings[kv] = _Holding(stops[1:], max(len(kv.tokens), LEAST_GAP), [_Saved(start, b) for b in reused])

    def chunk_end(self, kv: SequenceKV, start: int, end: int) -> int:
        return min([end, *(stop for stop in self._holdings[kv].stops if stop > start)])

    def drafts_end(self, kv: SequenceKV, start: int, end: int) -> int:
        return min(end, self._next_save_in_reply(kv, start))

    def begin_chunk(self, kv: SequenceKV, start: int) -> None:
        holding, table = self._holdings[kv], kv.tables[self.id]
        read = write = table[1]
        in_reply = start == self._next_save_in_reply(kv, start)
        if holding.saved and holding.saved[-1].position == start:
            read = holding.saved[-1].block
        elif (in_reply or start in holding.stops) and (taken := self._take_for_saving()):
            holding.saved.append(_Saved(start, read))
            holding.due, write = start + LEAST_GAP if in_reply else holding.due, taken[0]
        if table != [read, write]:
            table[:], kv.num_reported[self.id], kv.has_updates = (read, write), 0, True

    def rewind(self, kv: SequenceKV, position: int) -> int:
        """The failed step may have changed the state in part, so it is computed again from the first token."""
        holding = self._holdings[kv]
        self.pool.give_back([saved.block for saved in holding.saved])
        holding.saved, holding.due = [], max(holding.due, len(kv.tokens))
        return 0

    def advance(self, kv: SequenceKV, whole: int) -> list[bytes]:
        """A saved state is final once the chunk that reads it is complete, since that first adds accepted drafts."""
        holding, size = self._holdings[kv], self.block_size
        while holding.saved and holding.saved[0].position < kv.computed and holding.saved[0].position <= whole * size:
            position, block = holding.saved.pop(0)
            block_hash = kv.hashes[position // size - 1]
            if position >= kv.prompt_len and block_hash not in self.pool.hashes:
                self.pool.forget(holding.latest)
                holding.latest = [block_hash]
            self.pool.publish(block, block_hash)
            self.pool.give_back([block])
        return []  # no tier keeps states

    def release(self, kv: SequenceKV) -> list[int]:
        return [kv.tables[self.id][1], *(saved.block for saved in self._holdings.pop(kv).saved)]

    def shipped(self, tokens: int, first: int) -> range:
        return range(1)

    def in_shipping_order(self, kv: SequenceKV, tokens: int) -> list[int]:
        return kv.tables[self.id][1:]

    def _next_save_in_reply(self, kv: SequenceKV, start: int) -> int:
        due = max(start, self._holdings[kv].due)
        return blocks_for(due, self.block_size) * self.block_size if kv.hashes else kv.max_len

    def _take_for_saving(self) -> list[int] | None:
        """A new block, unless a sequence that is admitted later might need it."""
        num_saved = self.pool.num_held - len(self._holdings)
        return self.pool.take(1) if num_saved < self.pool.num_blocks - self._for_sequences else None
