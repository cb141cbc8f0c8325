"""A hybrid model's recurrent state. A block of this group is one sequence's whole state, from a pool of its own.

A sequence's table has two entries: the state that its next chunk reads, and the one that it writes. They are the same,
except when a state is *saved*, which is done by leaving its block behind, so that nothing is copied. A saved state has
a key that follows from the hash of the KV block that ends there, and a prefix hit is valid only where there is one.

    tokens    |-- shared with others --|---- the prompt's messages ----|--|---- the reply ----|--|
    saved                              ^ where the cached KV ended     ^ a checkpoint         ^ the latest

A prompt with no checkpoint near its end is saved at its last block. A long one is also saved at each *milestone*, so
that an edit far back in a conversation does not cost the whole of it.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.groups.policy import Hit, Policy, Retention
from disagg.kvcache.hashing import STATE_SUFFIX
from disagg.kvcache.layout import CacheGroup
from disagg.kvcache.sequence import SequenceKV
from disagg.protocol.layout import blocks_for

LEAST_GAP = 128  # tokens between two saves. Fewer are recomputed in less time than the extra step of a save takes
MILESTONE_TOKENS = 16384
_REMEMBERED = 16384  # states whose turn is known


class _Saved(NamedTuple):
    position: int
    block: int


class _Turn(NamedTuple):
    """The keys of the states that one turn of a conversation left, and of those that the turn before it did."""

    in_prompt: list[bytes]
    in_reply: list[bytes]
    before: list[bytes]


@dataclass(slots=True)
class _Holding:
    matched: int  # the position at which the cached KV ended when it was admitted
    due: int  # in its reply, the next save is at the first block edge from this position on
    stops: list[int] = field(default_factory=list)  # the positions in its prompt at which a state is to be saved
    saved: list[_Saved] = field(default_factory=list)  # that it still holds
    in_prompt: list[int] = field(default_factory=list)  # the positions of the prompt's states that it has published
    latest: list[bytes] = field(default_factory=list)  # the key of the one save in its reply that is kept
    loading: list[int] = field(default_factory=list)


class RecurrentState(Policy):
    resumes_anywhere = False

    def __init__(self, group: CacheGroup, pool: BlockPool, block_size: int) -> None:
        super().__init__(group, pool, block_size)
        self._for_sequences = pool.num_blocks * 3 // 4  # the others are for saved states
        self._holdings: dict[SequenceKV, _Holding] = {}
        self._suffix, self._milestone = STATE_SUFFIX, blocks_for(MILESTONE_TOKENS, block_size) * block_size
        self._turns: OrderedDict[bytes, _Turn | None] = OrderedDict()  # by state. None for that of a shared prefix

    def first_needed(self, kv: SequenceKV, hit: int) -> int:
        return max(hit - 1, 0)

    def most_sequences(self, limit: int) -> int:
        return min(limit, self._for_sequences)

    def blocks_to_reserve(self, kv: SequenceKV, hit: int) -> int:
        return 1

    def admit(self, kv: SequenceKV, hit: Hit, reused: list[int], new: list[int]) -> None:
        kv.tables[self.id] = new * 2
        self._holdings[kv] = _Holding(hit.matched * self.block_size, max(len(kv.tokens), LEAST_GAP))
        self._resume(kv, hit.blocks, reused)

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
        holding, size, keys = self._holdings[kv], self.block_size, []
        while holding.saved and holding.saved[0].position < kv.computed and holding.saved[0].position <= whole * size:
            position, block = holding.saved.pop(0)
            key = self._key_at(kv, position)
            if position < kv.prompt_len and position != kv.num_hit_tokens:
                holding.in_prompt.append(position)
                keys.append(key)
            elif position >= kv.prompt_len and key not in self.pool.hashes:
                self.pool.forget(holding.latest)  # so the tiers hear of a reply's state only when the reply ends
                holding.latest = [key]
            self.pool.publish(block, key)
            self.pool.give_back([block])
        return keys

    def retention(self, kv: SequenceKV) -> Retention:
        """The states of two turns are kept, since a prompt may part from the last one a little before its end.

        Older ones are outdated, unless they are at a milestone or at the end of a prefix that is shared.
        """
        holding, start, end = self._holdings[kv], kv.num_hit_tokens, kv.num_published * self.block_size
        named = [length - length % self.block_size for length in kv.checkpoints]
        lasting = {*named[:-1], *range(self._milestone, end + 1, self._milestone)}
        lasting |= {holding.matched} & set(holding.in_prompt)
        shared = [self._key_at(kv, at) for at in sorted(lasting) if 0 < at <= end]
        own = [self._key_at(kv, at) for at in holding.in_prompt if at not in lasting]
        resumed = [self._key_at(kv, start)] if start and start not in lasting else []
        last = self._turns.get(resumed[0], _Turn([], [], [])) if resumed else None
        if last is None:
            shared, resumed, last = shared + resumed, [], _Turn([], [], [])
        before = list(dict.fromkeys(last.in_prompt + resumed))
        # With no new state in its prompt, the next turn may have to resume where this one did.
        turn = _Turn(own, holding.latest, before) if own else _Turn(resumed, holding.latest, before)
        for key in shared + turn.in_prompt + turn.in_reply:
            self._turns[key] = None if key in shared else turn
            self._turns.move_to_end(key)
        while len(self._turns) > _REMEMBERED:
            self._turns.popitem(last=False)
        kept = list(dict.fromkeys(shared + before + own + holding.latest))
        return Retention(kept, [key for key in last.before + last.in_reply if key not in kept], tuple(holding.latest))

    def release(self, kv: SequenceKV) -> list[int]:
        return [kv.tables[self.id][1], *(saved.block for saved in self._holdings.pop(kv).saved)]

    def shipped(self, tokens: int, first: int) -> range:
        return range(1)

    def in_shipping_order(self, kv: SequenceKV, tokens: int) -> list[int]:
        return kv.tables[self.id][1:]

    def milestones(self, start: int, end: int) -> range:
        apart = self._milestone // self.block_size
        return range(start - start % apart + apart, end, apart)

    def left_behind(self, kv: SequenceKV, start: int, end: int) -> list[bytes]:
        keys = self.keys(kv, start, end)
        return keys + [reply for key in keys if (turn := self._turns.get(key)) for reply in turn.in_reply]

    def begin_load(self, kv: SequenceKV, hit: int) -> dict[bytes, int]:
        keys = [key for key in self.keys(kv, self.first_needed(kv, hit), hit) if key not in self.pool.hashes]
        blocks = self._holdings[kv].loading = self.pool.take_up_to(len(keys))
        return dict(zip(keys, blocks, strict=False))

    def end_load(self, kv: SequenceKV, hit: int) -> None:
        holding = self._holdings[kv]
        if hit > kv.num_published:
            self.pool.give_back([saved.block for saved in holding.saved])
            self._resume(kv, hit, self.pool.hold(self.keys(kv, hit - 1, hit)))
        self.pool.give_back(holding.loading)
        holding.loading = []

    def _resume(self, kv: SequenceKV, hit: int, reused: list[int]) -> None:
        """Start from the state after `hit` blocks, and choose where in the rest of the prompt to save others."""
        holding, size = self._holdings[kv], self.block_size
        start, last = hit * size, min(kv.reusable_tokens // size, len(kv.hashes)) * size
        named = [min(length - length % size, last) for length in kv.checkpoints]
        # The prompt's last block is of no use once a template rewrites its end, so it never displaces a checkpoint.
        ends = [last] if last - max(named, default=0) >= LEAST_GAP else []
        stops = [start]
        for stop in sorted([holding.matched, *named, *range(0, last, self._milestone), *ends]):
            if stop - stops[-1] >= LEAST_GAP:
                stops.append(stop)
        holding.stops, holding.saved = stops[1:], [_Saved(start, block) for block in reused]

    def _key_at(self, kv: SequenceKV, position: int) -> bytes:
        return kv.hashes[position // self.block_size - 1] + self._suffix

    def _next_save_in_reply(self, kv: SequenceKV, start: int) -> int:
        due = max(start, self._holdings[kv].due)
        return blocks_for(due, self.block_size) * self.block_size if kv.hashes else kv.max_len

    def _take_for_saving(self) -> list[int] | None:
        """A new block, unless a sequence that is admitted later might need it."""
        num_saved = self.pool.num_held - len(self._holdings)
        return self.pool.take(1) if num_saved < self.pool.num_blocks - self._for_sequences else None
