"""The tiers below the pool, as the scheduler sees them: somewhere else to look for a prefix."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from disagg.config.errors import DisaggError
from disagg.engine.engine import Engine
from disagg.kvcache.blocks import BlockPool
from disagg.transfer.depot import STORE_LANES, OpenArea
from disagg.transfer.interface import TransferError
from disagg.worker.host_tier import HostTier
from disagg.worker.metrics import WorkerMetrics
from disagg.worker.store_tier import StoreTier, lane_blocks
from disagg.worker.transfers import Transfers

logger = logging.getLogger(__name__)


class Tier(Protocol):
    def next_batch(self) -> list[bytes]:
        """The hashes that it would save now."""

    async def save(self, hashes: list[bytes]) -> None:
        """A block is not held while it is read. One that is evicted meanwhile is just not saved."""

    def may_hold(self, block_hash: bytes) -> bool: ...

    async def load(self, hashes: list[bytes], blocks: list[int], recompute_s: float) -> int:
        """How many of the first it has filled in. Once it returns, nothing more is written."""

    def forget(self, hashes: list[bytes]) -> None: ...


class Tiers:
    def __init__(self, engine: Engine, wake: Callable[[], None]) -> None:
        self._engine, self._scheduler, self._wake = engine, engine.scheduler, wake
        self._tiers: list[Tier] = []  # the nearest first
        self.shelf, self.host_bytes_a_second = BlockPool(0), 0.0  # the host tier's
        self._saving: dict[Tier, asyncio.Task[None]] = {}
        self._loading: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    @property
    def is_saving(self) -> bool:
        return bool(self._saving)

    async def open(self, store_url: str | None, transfers: Transfers, metrics: WorkerMetrics) -> None:
        scheduler, size = self._scheduler, self._engine.runner.cache.block_bytes
        if slots := self._engine.host_blocks:
            try:
                rates = await transfers.order(OpenArea("host", slots), float)
            except TransferError as error:
                logger.warning("going on without a host tier: %s", error)
            else:
                rates = rates[: len(rates) // len(self._engine.runner.storages)]  # the target's, on each rank
                self.shelf, self.host_bytes_a_second = BlockPool(slots), min(rates) * len(rates)
                # So that no one request, and seldom a burst, evicts a block that has not been saved.
                longest = scheduler.paging.spanning(self._engine.card.max_model_len) + 2 * scheduler.paging.tail
                margin = max(longest, scheduler.pool.num_blocks // 4)
                self._tiers.append(HostTier(scheduler.pool, self.shelf, margin, size, min(rates), transfers, metrics))
        if store_url and scheduler.states:
            raise DisaggError("a model with recurrent layers cannot share its KV through a store: leave out --kv-store")
        if store_url:
            try:
                await transfers.order(OpenArea("store", STORE_LANES * lane_blocks(size), store_url), float)
            except TransferError as error:
                raise DisaggError(f"--kv-store cannot work here, as {error}") from None
            self._tiers.append(StoreTier(scheduler.pool, scheduler.computed_hashes, size, transfers, metrics))
        metrics.publish_shelf(self.shelf)
        scheduler.below = self if self._tiers else None

    def save_some(self) -> None:
        """For whenever the pool may have changed."""
        for tier in self._tiers:
            if tier not in self._saving and (batch := tier.next_batch()):
                self._saving[tier] = asyncio.create_task(self._save(tier, batch))

    def load(self, hashes: list[bytes], blocks: list[int], start: int, done: Callable[[int], None]) -> bool:
        if not any(tier.may_hold(hashes[0]) for tier in self._tiers):
            return False
        self._loading.add(task := asyncio.create_task(self._load(hashes, blocks, start, done)))
        task.add_done_callback(self._loading.remove)
        return True

    def forget(self, hashes: list[bytes]) -> None:
        for tier in self._tiers:
            tier.forget(hashes)

    async def _save(self, tier: Tier, batch: list[bytes]) -> None:
        try:
            while batch:
                await tier.save(batch)
                batch = tier.next_batch()
        finally:
            del self._saving[tier]

    async def _load(self, hashes: list[bytes], blocks: list[int], start: int, done: Callable[[int], None]) -> None:
        count, step_time, size = 0, self._scheduler.step_time, self._scheduler.block_size
        assert step_time is not None
        try:
            for tier in self._tiers:
                if count < len(hashes) and tier.may_hold(hashes[count]):
                    span = start + count * size, start + len(hashes) * size
                    recompute_s = step_time.prompt_seconds(*span, self._scheduler.token_budget)
                    count += await tier.load(hashes[count:], blocks[count:], recompute_s)
        finally:
            done(count)
            self._wake()
