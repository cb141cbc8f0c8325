"""A full host tier under random conversations, for each kind of cache. A block holds only its key here."""

import asyncio
import random

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from disagg.kvcache.blocks import GrowingPool
from disagg.kvcache.layout import CacheLayout
from disagg.kvcache.manager import KVCacheManager
from disagg.kvcache.pools import Pools
from disagg.kvcache.sequence import SequenceKV
from disagg.kvcache.write_back import WriteBack
from disagg.offload.host_tier import HostTier
from disagg.offload.tier import TierMetrics
from disagg.offload.worker import Copy
from tests.support.workers import LAYOUT

TILES = replace(LAYOUT, head_dim=64, format="kvarn4")
STRIPED = {"heads": 1, "shard": (0, 2), "context_ranks": 2}
LAYOUTS = {
    "full": CacheLayout.of(LAYOUT),
    "full and windowed": CacheLayout.of(LAYOUT, windows=[0, 32]),
    "with a drafter": CacheLayout.of(LAYOUT, replace(LAYOUT, owner="drafter", reads_next_token=True)),
    "kvarn4": CacheLayout.of(TILES),
    "striped": CacheLayout.of(replace(LAYOUT, **STRIPED)),
    "striped kvarn4": CacheLayout.of(replace(TILES, **STRIPED)),
}
POOL_BLOCKS = 60


class Worker:
    """It stands in for the ranks too. A copy reads its blocks after a random delay, as a real one may."""

    def __init__(self, layout, seed):
        self.cache, self.host, self.rng = (
            KVCacheManager(layout, POOL_BLOCKS),
            Pools([GrowingPool()]),
            random.Random(seed),
        )
        sizes, metrics = [2 * self.cache.pool.num_blocks], TierMetrics(CollectorRegistry())
        self.tier = HostTier(self.cache, self.host, sizes, 1, 1e9, self, metrics, lambda: None)
        self.host[0].limit, self.in_slot, self.running, self.num_dirty = sizes[0], {}, [], 0

    async def command(self, command, kind, pool):
        assert isinstance(command, Copy)
        for _ in range(self.rng.randrange(4)):
            await asyncio.sleep(0)
        in_block = {stamp.block: stamp.hash for stamp in self.cache.pool.stamps(self.cache.pool.hashes)}
        self.in_slot |= {slot: in_block.get(block) for slot, block in zip(command.slots, command.blocks, strict=True)}

    async def keep_saving(self):
        while True:
            await (self.tier.save_next() if self.tier.has_work else asyncio.sleep(0))
            await asyncio.sleep(0)

    def act(self):
        rng, cache = self.rng, self.cache
        if rng.random() < 0.3:  # conversations share a system prompt, and some run twice at once
            tokens = [0] * 40 + [rng.randrange(1, 40)] * rng.randrange(1, 250)
            if cache.admit(kv := SequenceKV("", tokens, len(tokens), len(tokens) + 1)):
                self.running.append(kv)
        elif self.running and (kv := rng.choice(self.running)).computed < kv.prompt_len and rng.random() < 0.95:
            end = cache.grow(kv, min(kv.computed + rng.randrange(1, 200), kv.prompt_len))
            cache.advance(kv, end, end)
        elif self.running and rng.random() < 0.4:
            self.running.remove(kv)
            cache.free(kv)


async def run(layout, seed):
    worker, dirty = Worker(layout, seed), set()
    cache, host, saving = worker.cache, worker.host[0], asyncio.create_task(worker.keep_saving())
    for _ in range(1500):
        worker.act()
        assert all(key in cache.pool.hashes for key in cache.write_back.dirty), "a block with no copy was evicted"
        dirty = set(cache.write_back.dirty)
        await asyncio.sleep(0)
        assert all(key in host.hashes for key in dirty - cache.write_back.dirty), "a block was not written back"
        assert all(worker.in_slot[stamp.block] == stamp.hash for stamp in host.stamps(host.hashes))
        worker.num_dirty += len(dirty - cache.write_back.dirty)
    for kv in worker.running:
        cache.free(kv)
    for _ in range(200):
        await asyncio.sleep(0)
    assert saving.cancel() and worker.num_dirty > POOL_BLOCKS
    assert (cache.pool.num_held, host.num_held, cache.write_back.dirty) == (0, 0, set())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_block_that_gave_up_its_copy_is_written_back_before_it_is_evicted(kind, seed):
    asyncio.run(run(LAYOUTS[kind], seed))


def test_a_planted_fault_that_frees_dirty_blocks_at_once_is_caught(monkeypatch):
    monkeypatch.setattr(WriteBack, "on_free", lambda self, kv: self._running.pop(kv))
    with pytest.raises(AssertionError, match="a block with no copy was evicted"):
        asyncio.run(run(LAYOUTS["full"], 0))
