"""All of a worker's tiers: opening them, keeping them fed, and loading prefixes from them."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from disagg.config.errors import DisaggError
from disagg.kvcache.blocks import GrowingPool
from disagg.kvcache.manager import KVCacheManager
from disagg.kvcache.pools import Pools
from disagg.kvcache.sequence import SequenceKV
from disagg.offload.disk import RECORD, claim_folder, room_for
from disagg.offload.disk_tier import DiskTier
from disagg.offload.host_tier import HostTier
from disagg.offload.staged_tier import lane_blocks
from disagg.offload.store_tier import StoreTier
from disagg.offload.tier import OffloadRanks, Tier, TierMetrics
from disagg.offload.worker import LANES, Area, OpenArea
from disagg.transfer.interface import TransferError

logger = logging.getLogger(__name__)

_GATHER_S = 0.02  # between two rounds of saving, or nearly every decode step would start a copy of a block or two
_OPEN_DISK_S = 60.0


class Tiers:
    def __init__(
        self,
        cache: KVCacheManager,
        ranks: OffloadRanks,
        metrics: TierMetrics,
        recompute_s: Callable[[int, int], float],
        wake: Callable[[], None],
    ) -> None:
        """`recompute_s` predicts the time for a span of positions, and `wake` has the scheduler look again."""
        self._cache, self._ranks, self.metrics = cache, ranks, metrics
        self.recompute_s, self._wake = recompute_s, wake
        self._num_ranks = cache.layout.storages[0].shard[1]
        self.host, self.disk = (Pools(GrowingPool() for _ in cache.pools) for _ in range(2))
        self.host_sizes, self._host_bytes_a_second = [0] * len(cache.pools), 0.0
        self._tiers: dict[str, Tier] = {}
        self._host_tier: HostTier | None = None
        self._disk_tier: DiskTier | None = None
        self._saving: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    @property
    def is_saving(self) -> bool:
        return bool(self._saving)

    @property
    def rates(self) -> dict[str, float]:
        """The bytes a second that come into the pool from each tier, on all ranks together.

        KV that several ranks hold counts once, as it does in the sizes that a router divides by these rates.
        """
        layout = self._cache.layout
        shares = layout.unsharded_pool_bytes[0] / layout.pool_bytes[0]
        disk = self._disk_tier.bytes_a_second if self._disk_tier else 0.0
        return {"host": self._host_bytes_a_second * shares, "disk": disk * shares}

    async def open_host(self, size: int, max_model_len: int) -> bool:
        """Open a host tier of `size` bytes on each rank, if it works. Only its start is usable until `pin_host`."""
        cache, layout, sizes = self._cache, self._cache.layout, self._cache.layout.tier_sizes(size)
        try:
            rates = await self._open_area("host", sizes)
        except TransferError as error:
            logger.warning("going on without a host tier: %s", error)
            return False
        rate = min(rates[: self._num_ranks])
        self.host_sizes, self._host_bytes_a_second = sizes, rate
        # With this margin no single request, and seldom a burst, evicts a block that has not been saved.
        longest = sum(g.layout.table_length(max_model_len) + g.layout.extra_blocks for g in layout.target_groups)
        margin = max(longest, cache.pool.num_blocks // 4)
        tier = HostTier(cache, self.host, sizes, margin, rate, self._ranks, self.metrics, self._wake)
        self._tiers["host"] = self._host_tier = tier
        await tier.grow()
        return True

    async def pin_host(self) -> None:
        while self._host_tier and await self._host_tier.grow():
            pass

    async def open_disk(self, folder: str, size: int | None, sharers: int) -> None:
        """Open a disk tier of `size` bytes on each rank. By default, so many ranks share half of the disk's room."""
        layout, tier = self._cache.layout, DiskTier(self._cache, self.disk, self.host, self._ranks, self.metrics)
        try:
            async with asyncio.timeout(_OPEN_DISK_S):
                own, self._disk_lock = await asyncio.to_thread(claim_folder, folder, layout.storages)
                room = size or await asyncio.to_thread(room_for, own) // (2 * sharers)
                if not all(sizes := layout.tier_sizes(room, RECORD.size * len(layout.pool_storages[0]))):
                    if size:
                        raise DisaggError(f"--kv-disk-cache-bytes {size} is too little for any prefix: give more")
                    raise TransferError("the disk is full")
                await self._open_area("disk", self._lanes())
                await tier.open(str(own), sizes)
        except (TransferError, TimeoutError) as error:
            logger.warning("going on without a disk tier: %s", str(error) or "the disk does not answer")
            return
        self._tiers["disk"] = self._disk_tier = tier
        found, capacity = (layout.tier_tokens(blocks) for blocks in (self.disk[0].num_cached, sizes[0]))
        logger.info("the disk tier in %s holds %s of up to %s tokens", own, f"{found:,}", f"{capacity:,}")

    async def open_store(self, url: str) -> None:
        try:
            await self._open_area("store", self._lanes(), url)
        except TransferError as error:
            raise DisaggError(f"--kv-store cannot work here, as {error}") from None
        self._tiers["store"] = StoreTier(self._cache, self._ranks, self.metrics)

    def save_some(self) -> None:
        """Start saving what is due. Call it whenever the pool may have changed."""
        for name, tier in self._tiers.items():
            if name not in self._saving and tier.has_work:
                self._saving.add(name)
                self._spawn(self._save(name, tier))

    def load(self, name: str, kv: SequenceKV, done: Callable[[], None]) -> bool:
        """As `PrefixSource.load`, from the tier with this name."""
        if (tier := self._tiers.get(name)) and tier.may_lengthen(kv):
            self._spawn(self._load(name, tier, kv, done))
            return True
        return False

    def bring_up(self, keys: list[bytes], into_host: bool, patience_s: float, done: Callable[[], None]) -> None:
        """Read blocks from the disk, so that they can be lent, and call `done` however that ends."""

        async def bring_up() -> None:
            assert self._disk_tier is not None
            try:
                await self._disk_tier.bring_up(keys, into_host, patience_s)
            finally:
                done()

        self._spawn(bring_up())

    def forget(self, keys: list[bytes]) -> None:
        for tier in self._tiers.values():
            tier.forget(keys)

    def _lanes(self) -> list[int]:
        return [LANES * lane_blocks(size) for size in self._cache.layout.pool_bytes]

    async def _open_area(self, area: Area, sizes: list[int], url: str | None = None) -> list[float]:
        groups, rates = self._cache.layout.target_groups, []
        for pool, size in enumerate(sizes):
            group_layers = [group.layers for group in groups] if len(groups) > 1 and pool == 0 else []
            rates += await self._ranks.command(OpenArea(area, size, url, group_layers), float, pool)
        return rates

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)

    async def _save(self, name: str, tier: Tier) -> None:
        try:
            while tier.has_work:
                await tier.save_next()
                # A round that only refreshes blocks awaits nothing, so this also lets the loop run.
                await asyncio.sleep(0 if tier.has_work else _GATHER_S)
        finally:
            self._saving.remove(name)

    async def _load(self, name: str, tier: Tier, kv: SequenceKV, done: Callable[[], None]) -> None:
        try:
            (end, blocks), count = self._cache.begin_load(kv, await tier.find(kv)), 0
            try:
                if blocks:
                    count = await tier.load(list(blocks), list(blocks.values()), self.recompute_s(kv.computed, end))
            finally:
                self._cache.end_load(kv, list(blocks.items())[:count], name)
        finally:
            done()
            self._wake()
