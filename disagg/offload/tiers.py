"""All of a worker's tiers, as one source of prefixes for its scheduler."""

import asyncio
import logging
from collections.abc import Callable

from disagg.config.errors import DisaggError
from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.manager import KVCacheManager
from disagg.kvcache.sequence import SequenceKV
from disagg.offload.host_tier import HostTier
from disagg.offload.store_tier import StoreTier, lane_blocks
from disagg.offload.tier import OffloadRanks, Tier, TierMetrics
from disagg.offload.worker import STORE_LANES, OpenArea
from disagg.transfer.interface import TransferError

logger = logging.getLogger(__name__)


class Tiers:
    def __init__(
        self,
        cache: KVCacheManager,
        ranks: OffloadRanks,
        metrics: TierMetrics,
        recompute_s: Callable[[int, int], float],
        wake: Callable[[], None],
    ) -> None:
        """`recompute_s` predicts the time for a span of positions, and `wake` is called after each load."""
        self._cache, self._ranks, self._metrics, self._recompute_s, self._wake = (
            cache,
            ranks,
            metrics,
            recompute_s,
            wake,
        )
        self._tiers: list[Tier] = []  # the nearest first
        self.host_pool, self.host_bytes_a_second = BlockPool(0), 0.0
        self._saving: dict[Tier, asyncio.Task[None]] = {}
        self._loading: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    @property
    def is_saving(self) -> bool:
        return bool(self._saving)

    async def open_host(self, host_blocks: int, max_model_len: int) -> None:
        pool, layout = self._cache.pool, self._cache.layout
        try:
            rates = await self._ranks.command(OpenArea("host", slots := layout.storage_sizes(host_blocks, 0)[0]), float)
        except TransferError as error:
            logger.warning("going on without a host tier: %s", error)
            return
        rates = rates[: len(rates) // len(layout.storages)]  # the target's, on each rank
        self.host_pool, self.host_bytes_a_second = BlockPool(slots), min(rates) * len(rates)
        # With this margin no single request, and seldom a burst, evicts a block that has not been saved.
        longest = sum(g.layout.table_length(max_model_len) + g.layout.extra_blocks for g in layout.target_groups)
        margin = max(longest, pool.num_blocks // 4)
        host = HostTier(pool, self.host_pool, margin, layout.pool_block_bytes, min(rates), self._ranks, self._metrics)
        self._tiers.append(host)

    async def open_store(self, url: str) -> None:
        cache, size, groups = self._cache, self._cache.layout.pool_block_bytes, self._cache.layout.target_groups
        if cache.layout.state_bytes:
            raise DisaggError("a model with recurrent layers cannot share its KV through a store: leave out --kv-store")
        group_layers = [group.layers for group in groups] if len(groups) > 1 else []
        try:
            await self._ranks.command(OpenArea("store", STORE_LANES * lane_blocks(size), url, group_layers), float)
        except TransferError as error:
            raise DisaggError(f"--kv-store cannot work here, as {error}") from None
        self._tiers.append(StoreTier(cache.pool, cache.computed_keys, size, self._ranks, self._metrics))

    def save_some(self) -> None:
        """Start saving what is due. Call it whenever the pool may have changed."""
        for tier in self._tiers:
            if tier not in self._saving and (batch := tier.next_batch()):
                self._saving[tier] = asyncio.create_task(self._save(tier, batch))

    def load(self, kv: SequenceKV, done: Callable[[], None]) -> bool:
        if not any(self._candidates(tier, kv) for tier in self._tiers):
            return False
        self._loading.add(task := asyncio.create_task(self._load(kv, done)))
        task.add_done_callback(self._loading.remove)
        return True

    def forget(self, keys: list[bytes]) -> None:
        for tier in self._tiers:
            tier.forget(keys)

    def _candidates(self, tier: Tier, kv: SequenceKV) -> list[bytes]:
        return [key for key in self._cache.missing_keys(kv) if tier.may_hold(key)]

    async def _save(self, tier: Tier, batch: list[bytes]) -> None:
        try:
            while batch:
                await tier.save(batch)
                batch = tier.next_batch()
        finally:
            del self._saving[tier]

    async def _load(self, kv: SequenceKV, done: Callable[[], None]) -> None:
        try:
            for tier in self._tiers:
                if keys := self._candidates(tier, kv):
                    await self._load_from(tier, kv, keys)
        finally:
            done()
            self._wake()

    async def _load_from(self, tier: Tier, kv: SequenceKV, candidates: list[bytes]) -> None:
        # Where any part of a prefix is of use, it is quicker to load until a block is missing than to ask first.
        available = set(candidates) if self._cache.resumes_anywhere else await tier.find(candidates)
        (end, blocks), count = self._cache.begin_load(kv, available), 0
        try:
            if blocks:
                count = await tier.load(list(blocks), list(blocks.values()), self._recompute_s(kv.computed, end))
        finally:
            self._cache.end_load(kv, list(blocks.items())[:count])
