"""The disk tier. Its index is in memory, and is made again from the files when a worker starts."""

import asyncio
import time
from collections.abc import Container

from disagg.kvcache.blocks import BlockPool, GrowingPool
from disagg.kvcache.hashing import is_state
from disagg.kvcache.manager import KVCacheManager
from disagg.kvcache.pools import Pools, by_pool
from disagg.kvcache.sequence import SequenceKV
from disagg.offload.staged_tier import LANE_BYTES, StagedTier
from disagg.offload.tier import OffloadRanks, TierMetrics
from disagg.offload.worker import LANES, Area, Erase, OpenFiles, Read, Write
from disagg.transfer.interface import TransferError


class DiskTier(StagedTier):
    """It writes a block from the host tier if that has it, so a disk may lag far behind the pool and lose nothing."""

    name = "disk"
    lanes_a_load = LANES - 1

    def __init__(
        self,
        cache: KVCacheManager,
        pools: Pools[GrowingPool],
        host: Pools[GrowingPool],
        ranks: OffloadRanks,
        metrics: TierMetrics,
    ) -> None:
        super().__init__(cache, ranks, metrics)
        self._pools, self._host = pools, host
        self._forgotten: set[bytes] = set()  # since the batch that is being saved was chosen

    async def open(self, folder: str, sizes: list[int]) -> None:
        """Open the files, and take over the blocks that they hold."""
        answers = [
            await self._ranks.command(OpenFiles(folder, size), list[tuple[int, bytes]], index)
            for index, size in enumerate(sizes)
        ]
        for index, (pool, (contents, *_)) in enumerate(zip(self._pools, answers, strict=True)):
            pool.limit, written = sizes[index], dict(contents)
            slots = pool.take_up_to(max(written, default=-1) + 1)
            for slot, key in contents:
                if is_state(key) == index:
                    pool.publish(slot, key)
            pool.give_back([*written, *(slot for slot in slots if slot not in written)])
        self._log = self._cache.follow()

    @property
    def has_work(self) -> bool:
        return bool(self._log) and not self.is_paused("save")

    async def save_next(self) -> None:
        self._forgotten.clear()
        keys = self._log.next_batch(self._pools, lambda key: key in self._host or key in self._cache.pools, LANE_BYTES)
        try:
            for pool, own in self._in_lanes(keys):
                host = self._host[pool]
                in_host = {stamp.hash: stamp.block for stamp in host.stamps(own)}
                held = host.hold(in_host)
                try:
                    await self._write(pool, "host", in_host)
                finally:
                    host.give_back(held[::-1])
                await self._write(pool, "disk", await self._stage(pool, [key for key in own if key not in in_host]))
        except TransferError as error:
            self._on_failure("save", str(error))

    def may_lengthen(self, kv: SequenceKV) -> bool:
        is_short = kv.num_published < self._cache.reusable_blocks(kv) and not self.is_paused("load")
        return is_short and self._cache.lookup(kv, self._pools).blocks > kv.num_published

    async def find(self, kv: SequenceKV) -> Container[bytes]:
        return self._pools

    async def bring_up(self, keys: list[bytes], into_host: bool, patience_s: float) -> None:
        """Read blocks into the host tier or else into the pools, and leave them cached there for a peer to fetch."""
        pools: Pools[BlockPool] = self._host if into_host else self._cache.pools
        taken = [(pools[index], pools[index].take_up_to(len(own))) for index, own in by_pool(keys)]
        blocks, reads = [block for _, own in taken for block in own], list[asyncio.Task[int]]()

        async def load_to_host(pool: int, own: list[bytes], places: list[int], deadline: float) -> int:
            reads.append(reading := asyncio.create_task(self._read(pool, "host", places, own)))
            return await asyncio.wait_for(asyncio.shield(reading), deadline - time.monotonic())

        def give_back(_: object) -> None:
            for pool, own in taken:
                pool.give_back(own)

        if len(blocks) == len(keys) and not self.is_paused("load"):
            load_batch = load_to_host if into_host else self._load_batch
            count = await self._load(keys, blocks, time.monotonic() + patience_s, load_batch)
            for key, block in zip(keys[:count], blocks, strict=False):
                pools.of(key).publish(block, key)
        # A read that was abandoned may still write to its slots.
        asyncio.gather(*reads, return_exceptions=True).add_done_callback(give_back)

    def forget(self, keys: list[bytes]) -> None:
        self._forgotten.update(keys)
        for index, own in by_pool(keys):
            if slots := self._pools[index].hold([key for key in own if key in self._pools]):
                self._erase(index, slots)

    async def _write(self, index: int, area: Area, places: dict[bytes, int]) -> None:
        pool = self._pools[index]
        if not (slots := pool.take_up_to(len(places))):
            return
        keys = list(places)[: len(slots)]
        try:
            await self._ranks.command(Write(area, [places[key] for key in keys], slots, keys), type(None), index)
            for slot, key in zip(slots, keys, strict=True):
                pool.publish(slot, key)
            self._on_saved(len(slots))
            self.forget([key for key in keys if key in self._forgotten])
        finally:
            pool.give_back(slots[::-1])

    async def _get(self, pool: int, places: list[int], keys: list[bytes]) -> int:
        return await self._read(pool, "disk", places, keys)

    async def _read(self, index: int, area: Area, places: list[int], keys: list[bytes]) -> int:
        pool = self._pools[index]
        if not (count := len(slots := pool.hold(keys))):
            return 0
        try:
            answers = await self._ranks.command(Read(area, places[:count], slots, keys[:count]), list[bool], index)
            if damaged := [i for i, on_ranks in enumerate(zip(*answers, strict=True)) if not all(on_ranks)]:
                self._metrics.failures["disk"].labels("damaged").inc()
                self.forget([keys[i] for i in damaged])
            return min(damaged, default=count)
        finally:
            pool.give_back(slots)

    def _erase(self, index: int, slots: list[int]) -> None:
        """Erase held slots, and give them back afterwards, so that no new block's record is erased."""
        self._pools[index].withdraw(slots)
        erasing = self._ranks.command(Erase(slots), type(None), index)
        erasing.add_done_callback(asyncio.Task.exception)
        erasing.add_done_callback(lambda _: self._pools[index].give_back(slots))
