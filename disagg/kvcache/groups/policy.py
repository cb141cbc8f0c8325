"""The questions that a cache group's policy answers, with the answers that suit most groups.

Hits are counted in blocks and everything else in tokens, unless a name says otherwise.
"""

from collections.abc import Container
from typing import NamedTuple

from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.layout import CacheGroup
from disagg.kvcache.sequence import SequenceKV
from disagg.protocol.layout import blocks_for


class Hit(NamedTuple):
    blocks: int  # after which every group can resume
    matched: int  # that the first group alone could reuse


class Retention(NamedTuple):
    """What a sequence that ends leaves behind."""

    kept: list[bytes]  # the keys that a later turn may resume from, in the order of their positions
    outdated: list[bytes]  # those that are unlikely to be used again, the least likely last
    new: tuple[bytes, ...] = ()  # those that it computed, and that `advance` has not returned


class Policy:
    # If so, a hit is also valid at every earlier block, so any part of a prefix is of use. Such a policy gets no
    # `begin_chunk`, and may get `advance` only when a block is complete.
    resumes_anywhere = True

    def __init__(self, group: CacheGroup, pool: BlockPool, block_size: int) -> None:
        self.group, self.id, self.pool, self.block_size = group, group.id, pool, block_size
        # The target's groups share a pool, so each but the first adds its id to a block's hash.
        self._suffix = group.id.to_bytes(2) if group.id and group.storage == 0 else b""

    # What a hit is worth

    def keys(self, kv: SequenceKV, start: int, end: int) -> list[bytes]:
        """The names under which the pool and the tiers know this group's part of these whole blocks."""
        hashes = kv.hashes[start:end]
        return [block_hash + self._suffix for block_hash in hashes] if self._suffix else hashes

    def first_needed(self, kv: SequenceKV, hit: int) -> int:
        """The first block that must be there for the sequence to resume after `hit` blocks."""
        return 0

    def longest_hit(self, kv: SequenceKV, limit: int, elsewhere: Container[bytes]) -> int:
        """The most blocks, up to `limit`, after which it can resume from its pool and the keys that are `elsewhere`."""
        hit, first, cached = limit, self.first_needed(kv, limit), self.pool.hashes
        for index in reversed(range(limit)):
            if index < first:
                break
            if (key := kv.hashes[index] + self._suffix) not in cached and key not in elsewhere:
                hit, first = index, self.first_needed(kv, index)
        return hit

    def find(self, kv: SequenceKV, hit: int) -> list[int]:
        """The cached blocks that a hit reuses."""
        return self.pool.longest_prefix(self.keys(kv, self.first_needed(kv, hit), hit))

    # What to allocate

    def most_sequences(self, limit: int) -> int:
        return limit

    def blocks_to_reserve(self, kv: SequenceKV, hit: int) -> int:
        """The new blocks that admission takes. They must let the sequence finish its prompt with no others."""
        return 0

    def blocks_to_load_into(self, kv: SequenceKV, hit: int) -> int:
        """The most blocks that `begin_load` may take from the pool, to lengthen this hit."""
        return 0

    def admit(self, kv: SequenceKV, hit: Hit, reused: list[int], new: list[int]) -> None:
        """Make its block table, from blocks that are now held for it."""
        kv.tables[self.id] = reused + new

    def grow(self, kv: SequenceKV, end: int) -> int:
        """Make room for the positions before `end` as far as the pool allows, and return where the room ends."""
        return kv.max_len

    def tokens_to_reserve(self, kv: SequenceKV) -> int:
        """All that is known and a block to go on with, but never more than the sequence can use."""
        return min(len(kv.tokens) + self.block_size, kv.max_len - 1)

    # Where a step must stop

    def chunk_end(self, kv: SequenceKV, start: int, end: int) -> int:
        """How far a chunk of prompt may go."""
        return end

    def drafts_end(self, kv: SequenceKV, start: int, end: int) -> int:
        """How far drafts may go that begin at `start`, given that they may have to be taken back."""
        return end

    def begin_chunk(self, kv: SequenceKV, start: int) -> None:
        """A chunk that begins at `start` is about to join a step."""

    def rewind(self, kv: SequenceKV, position: int) -> int:
        """Where to go on from, after a failed step that may have written anything from `position` on."""
        return position

    # What may be freed

    def advance(self, kv: SequenceKV, whole: int) -> list[bytes]:
        """`kv.computed` has moved, and `whole` blocks are final. Publish and free, and return the published keys."""
        return []

    def retention(self, kv: SequenceKV) -> Retention:
        """It is asked just before `release`."""
        return Retention(self.keys(kv, 0, kv.num_published), [])

    def release(self, kv: SequenceKV) -> list[int]:
        """Forget the sequence, and return the blocks to give back, in the order of their positions."""
        return kv.tables[self.id]

    # What to ship or offload

    def whole_blocks(self, tokens: int) -> int:
        """How many of the blocks in shipping order so many tokens fill."""
        return tokens // self.block_size

    def shipped(self, tokens: int, first: int) -> range:
        """Which blocks, in shipping order, carry so many tokens to a worker that has those before the `first`."""
        return range(first, blocks_for(tokens, self.block_size))

    def in_shipping_order(self, kv: SequenceKV, tokens: int) -> list[int]:
        return kv.tables[self.id]

    def receiving(self, kv: SequenceKV, shipped: range) -> list[int]:
        """The blocks that a hand-off is to write."""
        return self.in_shipping_order(kv, len(kv.tokens))[shipped.start : shipped.stop]

    def on_received(self, kv: SequenceKV) -> None:
        """A hand-off has been committed."""

    def fetched_keys(self, kv: SequenceKV, start: int, end: int) -> list[tuple[bytes | None, int]]:
        """For each block that a fetch of this range lists, its key here and its place in that key's stripe.

        The key is None if the range has too little of the stripe.
        """
        return [(key, 0) for key in self.keys(kv, start, end)]

    def milestones(self, start: int, end: int) -> range:
        """The hits between these two at which it keeps what it needs to resume, whatever the prompt."""
        return range(0)

    def left_behind(self, kv: SequenceKV, start: int, end: int) -> list[bytes]:
        """The keys that are of no more use here once these blocks of a conversation have moved to another worker."""
        return self.keys(kv, start, end)

    def begin_load(self, kv: SequenceKV, hit: int) -> dict[bytes, int]:
        """A block to load each key into that a longer hit needs."""
        return {}

    def end_load(self, kv: SequenceKV, hit: int) -> None:
        """The loaded blocks have been published, and the pool now has what `hit` needs. Take that as its prefix."""
