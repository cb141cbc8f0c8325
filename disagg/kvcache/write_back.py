"""Lets a full tier do without copies of the blocks that running sequences hold. Plain Python, with no I/O or clock.

The pool cannot evict such a block, so its copy only takes the place of an idle conversation. The tier gives the copy
up, and the block is then *dirty*. When its sequence ends, a dirty block stays held until it has been written back.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.groups.full import FullAttention
from disagg.kvcache.groups.policy import Policy
from disagg.kvcache.sequence import SequenceKV

_LEAST_EXAMINED = 64  # blocks at a time, so that a long shared prefix is soon passed


@dataclass(slots=True)
class _Running:
    num_examined: int = 0  # of its published blocks, from the first
    dirty: list[tuple[bytes, int]] = field(default_factory=list)  # keys and blocks


class WriteBack:
    def __init__(self, pool: BlockPool, policies: list[Policy]) -> None:
        # Only full attention holds its blocks for as long as the sequence runs.
        self._pool, self._policies = pool, [policy for policy in policies if isinstance(policy, FullAttention)]
        self._running: dict[SequenceKV, _Running] = {}
        self._due: list[list[tuple[bytes, int]]] = []  # the dirty blocks of each sequence that has ended
        self.dirty: set[bytes] = set()

    @property
    def is_due(self) -> bool:
        return bool(self._due)

    def on_admit(self, kv: SequenceKV) -> None:
        self._running[kv] = _Running()

    def on_free(self, kv: SequenceKV) -> None:
        """Call it while the sequence still holds its blocks."""
        if dirty := self._running.pop(kv).dirty:
            self._pool.take(0, [block for _, block in dirty])
            self._due.append(dirty)

    def make_room(self, tier: BlockPool, count: int) -> None:
        """Free about so many of the tier's blocks, as far as running sequences allow.

        A shared block keeps its copy, or it would be written back after each of the sequences that use it.
        """
        wanted = tier.num_free + count
        for kv, running in self._running.items():
            while running.num_examined < kv.num_published and tier.num_free < wanted:
                start = running.num_examined
                running.num_examined = end = min(start + max(count, _LEAST_EXAMINED), kv.num_published)
                blocks = [pair for policy in self._policies for pair in policy.blocks_by_key(kv, start, end).items()]
                running.dirty += (own := [pair for pair in blocks if self._pool.has_one_holder(*pair)])
                self.dirty.update(keys := [key for key, _ in own])
                tier.forget(keys)

    @contextmanager
    def next_batch(self, most: int) -> Iterator[list[bytes]]:
        """The keys to write back now. Their blocks return to the pool afterwards, even if the copy has failed.

        A sequence's last blocks come first, so that the pool evicts it from its end.
        """
        batch = (dirty := self._due[0])[-most:]
        try:
            yield [key for key, _ in batch]
        finally:
            self.dirty.difference_update(key for key, _ in batch)
            self._pool.give_back([block for _, block in batch])
            del dirty[-most:]
            if not dirty:
                del self._due[0]
