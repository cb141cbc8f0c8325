"""The host tier: blocks that the pool is about to evict, kept in the host's memory."""

import logging
from collections.abc import Container

from disagg.kvcache.blocks import BlockPool
from disagg.offload.tier import OffloadRanks, TierMetrics
from disagg.offload.worker import Copy
from disagg.transfer.interface import TransferError

logger = logging.getLogger(__name__)

_BATCH_BYTES = 256 * 2**20


class HostTier:
    """An evicted block is overwritten at once, so the pool's `margin` coldest blocks are copied ahead of time."""

    def __init__(
        self,
        pool: BlockPool,
        host: BlockPool,
        margin: int,
        block_bytes: int,
        bytes_a_second: float,
        ranks: OffloadRanks,
        metrics: TierMetrics,
    ) -> None:
        self._pool, self._host, self._ranks, self._moved = pool, host, ranks, metrics.blocks
        self._margin = min(margin, max(host.num_blocks // 2, 1))  # or they would crowd out what has left the pool
        self._batch, self._block_s = max(_BATCH_BYTES // block_bytes, 1), block_bytes / bytes_a_second

    def next_batch(self) -> list[bytes]:
        return self._pool.soon_evicted(self._margin, min(self._batch, self._host.num_blocks - self._host.num_held))

    async def save(self, keys: list[bytes]) -> None:
        for key in keys:  # those that it has already count as new again
            self._host.give_back(self._host.hold([key]))
        stamps = self._pool.stamps([key for key in keys if key not in self._host.hashes])
        if not stamps or (slots := self._host.take(len(stamps))) is None:
            return
        if await self._copy(slots, [stamp.block for stamp in stamps], to_pool=False):
            for slot, stamp in zip(slots, stamps, strict=True):
                if self._pool.is_current(stamp):
                    self._host.publish(slot, stamp.hash)
        self._host.give_back(slots[::-1])  # so that they leave in the order in which they leave the pool

    def may_hold(self, key: bytes) -> bool:
        return key in self._host.hashes

    async def find(self, keys: list[bytes]) -> Container[bytes]:
        return self._host.hashes

    async def load(self, keys: list[bytes], blocks: list[int], recompute_s: float) -> int:
        if self._block_s * len(keys) > recompute_s:
            return 0
        slots = self._host.hold(keys)
        succeeded = await self._copy(slots, blocks[: len(slots)], to_pool=True)
        self._host.give_back(slots)
        return len(slots) if succeeded else 0

    def forget(self, keys: list[bytes]) -> None:
        self._host.forget(keys)

    async def _copy(self, slots: list[int], blocks: list[int], to_pool: bool) -> bool:
        try:
            await self._ranks.command(Copy("host", slots, blocks, to_pool), type(None))
        except TransferError as error:
            logger.warning("a copy of the host tier failed: %s", error)
            return False
        self._moved.labels("host", "loaded" if to_pool else "saved").inc(len(slots))
        return True
