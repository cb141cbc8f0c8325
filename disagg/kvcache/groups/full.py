"""Full attention, for GQA and MLA: every block is kept, and a sequence can resume at the edge of any of them."""

from collections.abc import Container
from itertools import filterfalse

from disagg.kvcache.groups.policy import Policy
from disagg.kvcache.sequence import SequenceKV


class FullAttention(Policy):
    def table_index(self, block: int) -> int:
        """Where the entries of the sequence's block with this number begin in its table."""
        return block

    def longest_hit(self, kv: SequenceKV, limit: int, elsewhere: Container[bytes]) -> int:
        keys = Policy.keys(self, kv, 0, limit)  # exactly one for each block, whatever a subclass adds
        lacking = filterfalse(elsewhere.__contains__, filterfalse(self.pool.hashes.__contains__, keys))
        return limit if (first := next(lacking, None)) is None else keys.index(first)

    def blocks_to_reserve(self, kv: SequenceKV, hit: int) -> int:
        reused = self.table_index(hit) - self.table_index(0)
        return self.group.layout.table_length(self.tokens_to_reserve(kv)) - reused

    def grow(self, kv: SequenceKV, end: int) -> int:
        table, layout = kv.tables[self.id], self.group.layout
        table += self.pool.take_up_to(layout.table_length(end) - len(table))
        return (len(table) - layout.extra_blocks) * layout.stripe_tokens

    def advance(self, kv: SequenceKV, whole: int) -> list[bytes]:
        if whole <= kv.num_published:
            return []
        blocks = self.blocks_by_key(kv, kv.num_published, whole)
        for key, block in blocks.items():
            self.pool.publish(block, key)
        return list(blocks)

    def begin_load(self, kv: SequenceKV, hit: int) -> dict[bytes, int]:
        return self.blocks_by_key(kv, kv.num_published, hit)

    def end_load(self, kv: SequenceKV, hit: int) -> None:
        table, start, end = kv.tables[self.id], self.table_index(kv.num_published), self.table_index(hit)
        # Some of the blocks were in the pool all along, after a gap that the load has filled.
        own, table[start:end] = table[start:end], self.pool.hold(self.keys(kv, kv.num_published, hit))
        self.pool.give_back(own)
        self.pool.withdraw(table[end:])  # loaded in vain, and about to be computed

    def blocks_by_key(self, kv: SequenceKV, start: int, end: int) -> dict[bytes, int]:
        """The pool's blocks that the sequence has for this range of its whole blocks."""
        blocks = kv.tables[self.id][self.table_index(start) : self.table_index(end)]
        return dict(zip(self.keys(kv, start, end), blocks, strict=True))
