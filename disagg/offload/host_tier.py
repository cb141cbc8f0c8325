"""The host tier: copies of the pools' blocks, in the host's memory."""

import logging
import time
from collections.abc import Callable, Container

from disagg.kvcache.blocks import GrowingPool
from disagg.kvcache.hashing import is_state
from disagg.kvcache.manager import KVCacheManager
from disagg.kvcache.pools import Pools, by_pool
from disagg.kvcache.sequence import SequenceKV
from disagg.offload.host_memory import PIN_BYTES
from disagg.offload.tier import OffloadRanks, TierMetrics
from disagg.offload.worker import Copy, Pin
from disagg.transfer.interface import TransferError

logger = logging.getLogger(__name__)

_BATCH_BYTES = 256 * 2**20
_STALE_AFTER_S = 600.0  # a conversation that has been idle for so long is not worth other blocks' write-backs


class HostTier:
    """An evicted block is overwritten at once, so it must have been copied before.

    A tier of at least twice the pool copies each block as soon as it is complete. Once it is full, it leaves running
    sequences' blocks to `WriteBack` before it evicts a recent conversation. A smaller tier would hold little besides
    what the pool has, so it copies only the pool's `margin` coldest blocks.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        pools: Pools[GrowingPool],
        sizes: list[int],
        margin: int,
        bytes_a_second: float,
        ranks: OffloadRanks,
        metrics: TierMetrics,
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called when blocks have returned to the pool."""
        self._cache, self._pools, self._sizes, self._ranks, self._moved = cache, pools, sizes, ranks, metrics.blocks
        self._log, self._block_bytes, self._bytes_a_second = cache.follow(), cache.layout.pool_bytes, bytes_a_second
        self._copies_early = sizes[0] >= 2 * cache.pool.num_blocks
        self._margin = min(margin, max(sizes[0] // 2, 1))  # or they would crowd out what has left the pool
        self._coldest: list[bytes] = []
        self._pinned_share, self._write_back, self._wake = 0.0, cache.write_back, wake
        self._batch_blocks = max(_BATCH_BYTES // self._block_bytes[0], 1)
        cache.pool.announces, cache.in_host = not self._copies_early, pools

    async def grow(self) -> bool:
        """Pin a little more of the memory, and return whether any is left to pin."""
        self._pinned_share += PIN_BYTES / (self._sizes[0] * self._block_bytes[0])
        for index, (pool, size) in enumerate(zip(self._pools, self._sizes, strict=True)):
            limit = min(max(int(self._pinned_share * size), 2), size)
            try:
                await self._ranks.command(Pin(limit), type(None), index)
            except TransferError as error:
                logger.warning("the host tier stays at %.0f%% of its size: %s", 100 * pool.limit / size, error)
                return False
            pool.limit = limit
        return self._pinned_share < 1

    @property
    def has_work(self) -> bool:
        if not (self._copies_early or self._coldest):
            most = min(self._batch_blocks, self._pools[0].limit - self._pools[0].num_held)
            self._coldest = self._cache.pool.soon_evicted(self._margin, most)
        return bool(self._log or self._coldest or self._write_back.is_due)

    async def save_next(self) -> None:
        self._pools[0].now = time.monotonic()
        if self._write_back.is_due:  # these come first, since other sequences may be waiting for their blocks
            with self._write_back.next_batch(self._batch_blocks) as keys:
                self._make_room(len(keys))
                await self._save(0, keys)
            self._wake()
            return
        keys = self._log.next_batch(self._pools, self._is_due, _BATCH_BYTES)
        coldest, self._coldest = self._coldest, []
        for index, own in by_pool(keys + [key for key in coldest if not self._pools[0].refresh(key)]):
            if index == 0:
                self._make_room(len(own))
            await self._save(index, [key for key in own if key not in self._write_back.dirty])

    def may_lengthen(self, kv: SequenceKV) -> bool:
        is_short = kv.num_published < self._cache.reusable_blocks(kv)
        return is_short and self._cache.lookup(kv, self._pools).blocks > kv.num_published

    async def find(self, kv: SequenceKV) -> Container[bytes]:
        return self._pools

    async def load(self, keys: list[bytes], blocks: list[int], recompute_s: float) -> int:
        self._pools[0].now = time.monotonic()
        parts, count = by_pool(keys), 0  # states come last among the keys, so these keep their order
        if sum(len(own) * self._block_bytes[index] for index, own in parts) > recompute_s * self._bytes_a_second:
            return 0
        held = [(index, self._pools[index].hold(own), len(own)) for index, own in parts]
        for index, slots, wanted in held:
            if not await self._copy(index, slots, blocks[count:], to_pool=True):
                break
            count += len(slots)
            if len(slots) < wanted:
                break
        for index, slots, _ in held:
            self._pools[index].give_back(slots)
        return count

    def forget(self, keys: list[bytes]) -> None:
        self._pools.forget(keys)

    def _is_due(self, key: bytes) -> bool:
        is_dirty = key in self._write_back.dirty
        return (self._copies_early or is_state(key)) and key in self._cache.pools and not is_dirty

    def _make_room(self, count: int) -> None:
        host = self._pools[0]
        lacking = count - (host.limit - host.num_used)
        if self._copies_early and lacking > 0 and host.now - host.last_used(lacking) < _STALE_AFTER_S:
            self._write_back.make_room(host, lacking)

    async def _save(self, index: int, keys: list[bytes]) -> None:
        pool, host = self._cache.pools[index], self._pools[index]
        stamps = pool.stamps(keys)
        slots = host.take_up_to(len(stamps))
        if await self._copy(index, slots, [stamp.block for stamp in stamps], to_pool=False):
            for slot, stamp in zip(slots, stamps, strict=False):
                if pool.is_current(stamp):
                    host.publish(slot, stamp.hash)
        host.give_back(slots[::-1])  # so that they leave in the order in which they came

    async def _copy(self, pool: int, slots: list[int], blocks: list[int], to_pool: bool) -> bool:
        try:
            if slots:
                await self._ranks.command(Copy("host", slots, blocks[: len(slots)], to_pool), type(None), pool)
        except TransferError as error:
            logger.warning("a copy of the host tier failed: %s", error)
            return False
        self._moved.labels("host", "loaded" if to_pool else "saved").inc(len(slots))
        return True
