"""The host tier: blocks that the pool is about to evict, kept in the host's memory."""

import logging

from disagg.kvcache.blocks import BlockPool
from disagg.transfer.depot import Copy
from disagg.transfer.interface import TransferError
from disagg.worker.metrics import WorkerMetrics
from disagg.worker.transfers import Transfers

logger = logging.getLogger(__name__)

_BATCH_BYTES = 256 * 2**20


class HostTier:
    """An evicted block is overwritten at once, so the coldest `margin` of the pool are copied ahead of time."""

    def __init__(
        self,
        pool: BlockPool,
        shelf: BlockPool,
        margin: int,
        block_bytes: int,
        bytes_a_second: float,
        transfers: Transfers,
        metrics: WorkerMetrics,
    ) -> None:
        self._pool, self._shelf, self._transfers, self._moved = pool, shelf, transfers, metrics.tier_blocks
        self._margin = min(margin, max(shelf.num_blocks // 2, 1))  # or they would crowd out what has left the pool
        self._batch, self._block_s = max(_BATCH_BYTES // block_bytes, 1), block_bytes / bytes_a_second

    def next_batch(self) -> list[bytes]:
        return self._pool.soon_evicted(self._margin, min(self._batch, self._shelf.num_blocks - self._shelf.num_held))

    async def save(self, hashes: list[bytes]) -> None:
        for block_hash in hashes:  # those that it has already count as new again
            self._shelf.give_back(self._shelf.take(0, self._shelf.longest_prefix([block_hash])) or [])
        stamps = self._pool.stamps([block_hash for block_hash in hashes if block_hash not in self._shelf.hashes])
        if not stamps or (slots := self._shelf.take(len(stamps))) is None:
            return
        if await self._copy(slots, [stamp.block for stamp in stamps], to_pool=False):
            for slot, stamp in zip(slots, stamps, strict=True):
                if self._pool.is_current(stamp):
                    self._shelf.publish(slot, stamp.hash)
        self._shelf.give_back(slots[::-1])  # so that they leave in the order in which they leave the pool

    def may_hold(self, block_hash: bytes) -> bool:
        return block_hash in self._shelf.hashes

    async def load(self, hashes: list[bytes], blocks: list[int], recompute_s: float) -> int:
        if self._block_s * len(hashes) > recompute_s:
            return 0
        slots = self._shelf.take(0, self._shelf.longest_prefix(hashes)) or []
        succeeded = await self._copy(slots, blocks[: len(slots)], to_pool=True)
        self._shelf.give_back(slots)
        return len(slots) * succeeded

    def forget(self, hashes: list[bytes]) -> None:
        self._shelf.withdraw([stamp.block for stamp in self._shelf.stamps(hashes)])

    async def _copy(self, slots: list[int], blocks: list[int], to_pool: bool) -> bool:
        try:
            await self._transfers.order(Copy("host", slots, blocks, to_pool), type(None))
        except TransferError as error:
            logger.warning("a copy of the host tier failed: %s", error)
            return False
        self._moved.labels("host", "loaded" if to_pool else "saved").inc(len(slots))
        return True
