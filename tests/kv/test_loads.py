"""A prefix that is partly in the pool and partly in a tier, while other sequences take blocks. There are no tensors."""

import pytest
from msgspec.structs import replace

from disagg.kvcache.layout import CacheLayout
from disagg.kvcache.manager import KVCacheManager
from disagg.kvcache.sequence import SequenceKV
from tests.support.workers import LAYOUT

STATE = replace(LAYOUT, kind="state", block_size=1)
LAYOUTS = {
    "full": CacheLayout.of(LAYOUT),
    "windows": CacheLayout.of(replace(LAYOUT, layers=3), windows=[0, 32, 32]),
    "hybrid": CacheLayout.of(LAYOUT, STATE),
}
PROMPT, HIT = list(range(200)), 192


def after_a_turn(kind):
    """A cache whose pools have lost all but blocks 4 to 7 of full attention, and the keys that a tier has."""
    cache = KVCacheManager(LAYOUTS[kind], num_blocks=20, num_states=8)
    kv, again = (SequenceKV("", PROMPT, 200, 201) for _ in range(2))
    assert cache.admit(kv)
    while (start := kv.computed) < 200:
        end = cache.grow(kv, cache.chunk_end(kv, start, 200))
        cache.begin_chunk(kv, start, 0)
        cache.advance(kv, end, end)
    cache.free(kv)
    in_tier = {key for pool in cache.pools for key in pool.hashes}
    cache.pools.forget(in_tier - set(kv.hashes[4:8]))
    assert cache.admit(again) and not again.computed
    return cache, again, in_tier


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_hit_survives_others_taking_every_block_that_they_can_during_its_load(kind):
    cache, kv, in_tier = after_a_turn(kind)
    _, blocks = cache.begin_load(kv, in_tier)
    assert not blocks.keys() & kv.hashes[4:8]
    taken = cache.pool.take_up_to(1000)
    cache.end_load(kv, blocks.items())
    assert kv.cached_by_tier == {"host": HIT}
    cache.pool.give_back(taken)
    cache.free(kv)
    assert not any(pool.num_held for pool in cache.pools)


def test_blocks_that_a_windows_load_evicts_from_the_same_prefix_are_loaded_too():
    cache, kv, in_tier = after_a_turn("windows")
    cache.pool.take(cache.pool.num_free)
    cache.end_load(kv, cache.begin_load(kv, in_tier)[1].items())
    assert kv.cached_by_tier == {"host": HIT}


def test_a_windowed_request_waits_for_room_to_load_its_windows_unless_it_is_alone():
    def admits(num_blocks, has_neighbour):
        (cache := KVCacheManager(LAYOUTS["windows"], num_blocks)).follow()
        cache.pool.take(has_neighbour)
        return cache.admit(SequenceKV("", PROMPT, 200, 201))

    # It takes 13 blocks for full attention and 4 for each window. Each window's load takes 2 more.
    assert admits(7, has_neighbour=False)
    assert not admits(8, has_neighbour=True) and admits(9, has_neighbour=True)
