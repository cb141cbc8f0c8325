"""Block allocation and the prefix cache. There are no tensors here: a block is a number."""

import math
from collections import OrderedDict
from collections.abc import Iterable, KeysView, Sequence
from itertools import islice, repeat, takewhile
from typing import NamedTuple


class Stamp(NamedTuple):
    """Identifies a block's content at one moment, so that a reader can tell whether it has been evicted since."""

    hash: bytes
    block: int
    withdrawals: int


class BlockPool:
    """Each block is *held* by sequences, *cached* (unheld, but findable by its hash) or *free*."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        self._free = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, float] = OrderedDict()  # when each was last used, the earliest first
        self._unannounced: OrderedDict[int, None] = OrderedDict()  # the cached ones that `soon_evicted` has not named
        self._withdrawals = [0] * num_blocks
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.changes: set[bytes] | None = None  # if a listener sets it, it collects the hashes that come or go
        self.now = 0.0  # keep it up to date, if `last_used` is to be called
        self.announces = False  # set it before any block is cached, if `soon_evicted` is to be called

    @property
    def hashes(self) -> KeysView[bytes]:
        return self._block_of.keys()

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_held(self) -> int:
        return self.num_blocks - self.num_free - self.num_cached

    def longest_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = map(self._block_of.get, hashes, repeat(-1))
        return list(takewhile((-1).__ne__, blocks))  # with no loop in Python, since a turn has thousands of blocks

    def has_one_holder(self, block_hash: bytes, block: int) -> bool:
        """Whether this is the block that the hash finds, and it is held only once."""
        return self._block_of.get(block_hash) == block and self._holders[block] == 1

    def num_available(self, shared: Iterable[int] = ()) -> int:
        """How many new blocks could be taken beside the `shared` ones."""
        return self.num_free + self.num_cached - len(self._cached.keys() & shared)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` blocks and `count` new ones after them: all of that, or nothing."""
        if count and count > self.num_available(shared):
            return None
        for block in shared:
            self._cached.pop(block, None)
            self._unannounced.pop(block, None)
        blocks = [*shared, *(self._free.pop() for _ in range(min(count, len(self._free))))]
        if (lacking := len(shared) + count - len(blocks)) > 0:
            self.withdraw(list(islice(self._cached, lacking)))
            blocks += [self._free.pop() for _ in range(lacking)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def take_up_to(self, count: int) -> list[int]:
        return self.take(min(count, self.num_available())) or []

    def hold(self, hashes: Iterable[bytes]) -> list[int]:
        """Hold the blocks of the longest prefix that is here."""
        return self.take(0, self.longest_prefix(hashes)) or []

    def give_back(self, blocks: Sequence[int]) -> None:
        # Last block first, so that a chain is evicted from its end and what stays is still a prefix.
        for block in reversed(blocks):
            assert self._holders[block] > 0, f"block {block} is given back twice"
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._hash_of:
                self._cached[block] = self.now
                if self.announces:
                    self._unannounced[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Make a full, written block findable. Of two that were computed side by side, the first stays."""
        assert self._holders[block] > 0, f"block {block} is published by nobody"
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            if self.changes is not None:
                self.changes.add(block_hash)

    def withdraw(self, blocks: Iterable[int]) -> None:
        """Stop others from finding these blocks."""
        for block in blocks:
            if (block_hash := self._hash_of.pop(block, None)) is not None:
                del self._block_of[block_hash]
                self._withdrawals[block] += 1
                if block in self._cached:
                    del self._cached[block]
                    self._unannounced.pop(block, None)
                    self._free.append(block)
                if self.changes is not None:
                    self.changes.add(block_hash)

    def forget(self, hashes: Iterable[bytes]) -> None:
        self.withdraw([stamp.block for stamp in self.stamps(hashes)])

    def refresh(self, block_hash: bytes) -> bool:
        """Make a block the last to be evicted, and return whether it is here."""
        if (block := self._block_of.get(block_hash, -1)) in self._cached:
            self._cached[block] = self.now
            self._cached.move_to_end(block)
        return block >= 0

    def demote(self, block_hash: bytes) -> None:
        """Make a block the first to be evicted."""
        if (block := self._block_of.get(block_hash, -1)) in self._cached:
            self._cached[block] = -math.inf
            self._cached.move_to_end(block, last=False)

    def last_used(self, count: int) -> float:
        """When the latest of the next `count` blocks to be evicted was used. A demoted block counts as never used."""
        return max(islice(self._cached.values(), count), default=self.now)

    def soon_evicted(self, margin: int, most: int) -> list[bytes]:
        """The hashes that would go if `margin` blocks were taken, the first to go first. Each is given once."""
        count = min(margin - self.num_free - (self.num_cached - len(self._unannounced)), most, len(self._unannounced))
        return [self._hash_of[self._unannounced.popitem(last=False)[0]] for _ in range(count)]

    def stamps(self, hashes: Iterable[bytes]) -> list[Stamp]:
        """A stamp for each of the hashes that is here, with which to read its block without holding it."""
        blocks = [(block_hash, self._block_of.get(block_hash)) for block_hash in hashes]
        return [Stamp(block_hash, block, self._withdrawals[block]) for block_hash, block in blocks if block is not None]

    def is_current(self, stamp: Stamp) -> bool:
        return self._withdrawals[stamp.block] == stamp.withdrawals


class GrowingPool(BlockPool):
    """A tier's pool. It may have millions of blocks, so it keeps track only of those that it has needed."""

    def __init__(self) -> None:
        super().__init__(0)
        self.limit = 0  # the blocks that it may have

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free

    def take_up_to(self, count: int) -> list[int]:
        if (more := min(count - self.num_free, self.limit - self.num_blocks)) > 0:
            self._holders += [0] * more
            self._withdrawals += [0] * more
            self._free += reversed(range(self.num_blocks, self.num_blocks + more))
            self.num_blocks += more
        return super().take_up_to(count)
