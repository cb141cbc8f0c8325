"""What the disk and the store share: their blocks pass through host memory, and either may be slow or fail."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Literal

from disagg.kvcache.manager import KVCacheManager
from disagg.kvcache.pools import by_pool
from disagg.offload.tier import OffloadRanks, TierMetrics
from disagg.offload.worker import LANES, Copy
from disagg.transfer.interface import TransferError

logger = logging.getLogger(__name__)

LANE_BYTES = 16 * 2**20
PATIENCE_S = 1.0  # how much longer than recomputing a request waits for the tier
_MOST_IN_LANE = 256
_WORTH_S = 0.1  # a load may be this much slower than recomputing, since it leaves the device free
_PAUSE_S = 5.0  # after a failure

LoadBatch = Callable[[int, list[bytes], list[int], float], Awaitable[int]]


def lane_blocks(block_bytes: int) -> int:
    return min(max(LANE_BYTES // block_bytes, 1), _MOST_IN_LANE)


class StagedTier(ABC):
    """A *lane* is room for one batch in host memory. Each pool has one for saving, and the others for loading."""

    name: Literal["disk", "store"]
    lanes_a_load = 1

    def __init__(self, cache: KVCacheManager, ranks: OffloadRanks, metrics: TierMetrics) -> None:
        self._cache, self._ranks, self._metrics, self._block_bytes = cache, ranks, metrics, cache.layout.pool_bytes
        self._lane_blocks = [lane_blocks(size) for size in self._block_bytes]
        self._inboxes = [asyncio.Queue[list[int]]() for _ in self._block_bytes]
        for inboxes, size in zip(self._inboxes, self._lane_blocks, strict=True):
            for lane in range(1, LANES):
                inboxes.put_nowait(list(range(lane * size, (lane + 1) * size)))
        self._paused_until = {"save": -math.inf, "load": -math.inf}  # separately, since a full tier can be read
        self._is_failing = {"save": False, "load": False}
        # The time that recent loads took for each byte. It starts at 0, and `_confidence` is how far it has left that.
        self._byte_s = self._confidence = 0.0

    @property
    def bytes_a_second(self) -> float:
        """Of recent loads, on one rank. It is 0 before the first."""
        return self._confidence / self._byte_s if self._byte_s else 0.0

    def is_paused(self, action: str) -> bool:
        return time.monotonic() < self._paused_until[action]

    async def load(self, keys: list[bytes], blocks: list[int], recompute_s: float) -> int:
        loss_s = (self._byte_s * self._bytes_of(keys) - recompute_s) / len(keys)  # for each block
        most = min(len(keys), max(int(_WORTH_S / loss_s), 1)) if loss_s > 0 else len(keys)
        return await self._load(keys[:most], blocks, time.monotonic() + PATIENCE_S + recompute_s, self._load_batch)

    @abstractmethod
    async def _get(self, pool: int, places: list[int], keys: list[bytes]) -> int:
        """Read the leading blocks that are there and sound into a lane, and return their number."""

    async def _load(self, keys: list[bytes], blocks: list[int], deadline: float, load_batch: LoadBatch) -> int:
        """Load batch after batch until one falls short, and return the number of leading blocks that came."""
        batches, count, began = deque[tuple[int, int, list[bytes]]](), 0, time.monotonic()
        for pool, own in self._in_lanes(keys):  # states come last among the keys, so these keep their order
            batches.append((pool, count, own))
            count += len(own)

        async def work() -> None:
            nonlocal count
            while batches:
                (pool, start, own), loaded = batches.popleft(), 0
                try:
                    loaded = await load_batch(pool, own, blocks[start : start + len(own)], deadline)
                    self._is_failing["load"] = False
                except (TransferError, TimeoutError) as error:
                    self._on_failure("load", str(error) or "it is slower than recomputing")
                if loaded < len(own):
                    count = min(count, start + loaded)
                    batches.clear()

        await asyncio.gather(*[work() for _ in range(self.lanes_a_load)])
        if count:
            self._observe(self._bytes_of(keys[:count]), time.monotonic() - began)
        self._metrics.blocks.labels(self.name, "loaded").inc(count)
        return count

    async def _load_batch(self, pool: int, keys: list[bytes], blocks: list[int], deadline: float) -> int:
        places = await asyncio.wait_for(self._inboxes[pool].get(), deadline - time.monotonic())
        getting = asyncio.create_task(self._get(pool, places[: len(keys)], keys))
        try:
            if count := await asyncio.wait_for(asyncio.shield(getting), deadline - time.monotonic()):
                await self._ranks.command(Copy(self.name, places[:count], blocks[:count], True), type(None), pool)
            return count
        finally:  # a read that was abandoned may still write to its lane
            getting.add_done_callback(asyncio.Task.exception)
            getting.add_done_callback(lambda _: self._inboxes[pool].put_nowait(places))

    async def _stage(self, pool: int, keys: list[bytes]) -> dict[bytes, int]:
        """Copy up to a lane of blocks from the pool, and return the place of each that was not evicted meanwhile."""
        if stamps := self._cache.pools[pool].stamps(keys):
            copy = Copy(self.name, list(range(len(stamps))), [stamp.block for stamp in stamps], False)
            await self._ranks.command(copy, type(None), pool)
        return {stamp.hash: place for place, stamp in enumerate(stamps) if self._cache.pools[pool].is_current(stamp)}

    def _in_lanes(self, keys: list[bytes]) -> list[tuple[int, list[bytes]]]:
        parts = [(pool, own, self._lane_blocks[pool]) for pool, own in by_pool(keys)]
        return [(pool, own[start : start + size]) for pool, own, size in parts for start in range(0, len(own), size)]

    def _bytes_of(self, keys: list[bytes]) -> int:
        return sum(len(own) * self._block_bytes[pool] for pool, own in by_pool(keys))

    def _observe(self, size: int, seconds: float) -> None:
        """A load counts in proportion to its size, since a small one's time is mostly latency."""
        weight = min(size / (4 * self._lane_blocks[0] * self._block_bytes[0]), 0.5)
        self._byte_s += (seconds / size - self._byte_s) * weight
        self._confidence += (1 - self._confidence) * weight

    def _on_saved(self, count: int) -> None:
        self._is_failing["save"] = False
        self._metrics.blocks.labels(self.name, "saved").inc(count)

    def _on_failure(self, action: str, reason: str) -> None:
        if not self._is_failing[action]:
            logger.warning("cannot %s blocks with the %s, and will go on trying: %s", action, self.name, reason)
        self._is_failing[action], self._paused_until[action] = True, time.monotonic() + _PAUSE_S
        self._metrics.failures[self.name].labels(action).inc()
