"""Sliding-window attention: a sequence holds only the blocks inside its window, and can resume where those are cached.

    tokens    |------ given back, and cached ------|------ window ------|-- still to compute --|
    table      NO_BLOCK   ...              NO_BLOCK  a    b    c    d      spare blocks go here

A sequence is admitted with a window's worth of blocks, and takes a new one for each that it gives back. That cannot
fail, because it lets no other sequence share a block that it may still have to exchange. So it always finishes its
prompt, and it takes more blocks for longer chunks only when the pool has them.
"""

from dataclasses import dataclass, field

from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.groups.policy import Hit, Policy, Retention
from disagg.kvcache.layout import CacheGroup
from disagg.kvcache.sequence import NO_BLOCK, SequenceKV
from disagg.protocol.layout import blocks_for


@dataclass(slots=True)
class _Holding:
    spare: list[int]  # held, and not in the table yet
    hit: Hit
    first: int = 0  # the first entry of the table that is a block
    num_published: int = 0
    loading: list[int] = field(default_factory=list)


class SlidingWindow(Policy):
    resumes_anywhere = False

    def __init__(self, group: CacheGroup, pool: BlockPool, block_size: int) -> None:
        super().__init__(group, pool, block_size)
        self._holdings: dict[SequenceKV, _Holding] = {}

    def first_needed(self, kv: SequenceKV, hit: int) -> int:
        return self._first_kept(kv, hit * self.block_size)

    def blocks_to_reserve(self, kv: SequenceKV, hit: int) -> int:
        total = blocks_for(self.tokens_to_reserve(kv), self.block_size)
        window = blocks_for(self.group.window, self.block_size) + 2  # it may begin and end inside a block
        leased = total - kv.keep_from.get(self.id, total)
        return min(total - hit, max(window, leased))

    def blocks_to_load_into(self, kv: SequenceKV, hit: int) -> int:
        return min(kv.reusable_tokens // self.block_size - hit, blocks_for(self.group.window, self.block_size))

    def admit(self, kv: SequenceKV, hit: Hit, reused: list[int], new: list[int]) -> None:
        self._holdings[kv] = _Holding(new, hit)
        self._move_window(kv, hit.blocks - len(reused), reused, hit.blocks)

    def grow(self, kv: SequenceKV, end: int) -> int:
        table, spare = kv.tables[self.id], self._holdings[kv].spare
        lacking = max(blocks_for(end, self.block_size) - len(table), 0)
        table += spare[:lacking] + self.pool.take_up_to(lacking - len(spare))
        del spare[:lacking]
        return len(table) * self.block_size

    def advance(self, kv: SequenceKV, whole: int) -> list[bytes]:
        table, holding, first = kv.tables[self.id], self._holdings[kv], self._first_kept(kv, kv.computed)
        reserved = len(table) + len(holding.spare)
        end = whole if reserved * self.block_size >= len(kv.tokens) else min(whole, first)
        keys = self.keys(kv, holding.num_published, end)
        for index, key in enumerate(keys, holding.num_published):
            self.pool.publish(table[index], key)
        holding.num_published += len(keys)
        if (leaving := first - holding.first) > 0:
            self.pool.give_back(table[holding.first : first])
            table[holding.first : first], holding.first = [NO_BLOCK] * leaving, first
            wanted = blocks_for(self.tokens_to_reserve(kv), self.block_size) - reserved
            holding.spare += self.pool.take_up_to(min(leaving, wanted))
        return keys

    def retention(self, kv: SequenceKV) -> Retention:
        """Of the windows that it passed through, only those at which another prompt may branch off are of use."""
        holding, size = self._holdings[kv], self.block_size
        lengths = kv.num_hit_tokens, *kv.checkpoints, kv.prompt_len - 1, kv.prompt_len
        edges = {holding.hit.matched, kv.num_published, *(length // size for length in lengths)}
        kept = {index for edge in edges for index in range(self._first_seen(edge * size), edge)}
        published, hashes, suffix = min(holding.num_published, len(kv.hashes)), kv.hashes, self._suffix
        passed = reversed(range(kv.num_hit_tokens // size, published))
        return Retention(
            [hashes[i] + suffix for i in sorted(kept) if i < published],
            [hashes[i] + suffix for i in passed if i not in kept],
        )

    def release(self, kv: SequenceKV) -> list[int]:
        return kv.tables[self.id] + self._holdings.pop(kv).spare

    def shipped(self, tokens: int, first: int) -> range:
        """The window of the prompt's last whole block is shipped, so that the receiver can serve a hit there too."""
        edge = (tokens - 1) // self.block_size * self.block_size
        return super().shipped(tokens, max(first, self._first_seen(edge)))

    def receiving(self, kv: SequenceKV, shipped: range) -> list[int]:
        return self._holdings[kv].spare[: len(shipped)]

    def on_received(self, kv: SequenceKV) -> None:
        hit = len(kv.tables[self.id])
        if (first := self.shipped(len(kv.tokens), hit).start) > hit:
            self._move_window(kv, first, [], first)
        self.grow(kv, len(kv.tokens))

    def begin_load(self, kv: SequenceKV, hit: int) -> dict[bytes, int]:
        keys = [key for key in self.keys(kv, self.first_needed(kv, hit), hit) if key not in self.pool.hashes]
        blocks = self._holdings[kv].loading = self.pool.take_up_to(len(keys))
        return dict(zip(keys, blocks, strict=False))

    def end_load(self, kv: SequenceKV, hit: int) -> None:
        holding, first = self._holdings[kv], self.first_needed(kv, hit)
        if hit > kv.num_published:
            self._move_window(kv, first, self.pool.hold(self.keys(kv, first, hit)), hit)
        needed = self.blocks_to_reserve(kv, hit)
        self.pool.give_back(holding.loading + holding.spare[needed:])
        holding.loading, holding.spare = [], holding.spare[:needed]

    def _move_window(self, kv: SequenceKV, first: int, blocks: list[int], num_published: int) -> None:
        """Replace the table with one that has only `blocks`, from the entry `first` on."""
        holding = self._holdings[kv]
        self.pool.give_back(kv.tables[self.id][holding.first :])
        kv.tables[self.id] = [NO_BLOCK] * first + blocks
        holding.first, holding.num_published = first, num_published

    def _first_seen(self, position: int) -> int:
        """The first block that the token at this position attends to."""
        return max(position - self.group.window + 1, 0) // self.block_size

    def _first_kept(self, kv: SequenceKV, position: int) -> int:
        first = self._first_seen(position)
        return min(first, kv.keep_from.get(self.id, first))
