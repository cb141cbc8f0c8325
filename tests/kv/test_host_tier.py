"""The host tier's decisions, with the real scheduler and real copies, which a test may hold up."""

import asyncio
import ctypes
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from prometheus_client import CollectorRegistry

from disagg.config.errors import DisaggError
from disagg.config.settings import EngineSettings
from disagg.engine.engine import Engine
from disagg.engine.sequence import Sequence, State
from disagg.engine.startup import sizing
from disagg.engine.startup.build import load_model
from disagg.engine.startup.meters import GIB
from disagg.engine.startup.sizing import HostUse, count_host_blocks
from disagg.kvcache.hashing import hints
from disagg.kvcache.layout import CacheLayout
from disagg.kvcache.storage import KVStorage
from disagg.offload import host_memory
from disagg.offload.tier import TierMetrics
from disagg.offload.tiers import Tiers
from disagg.protocol.sampling import SamplingParams
from disagg.protocol.step_time import StepTime
from disagg.router.cluster.prefixes import Chain, PrefixIndex
from disagg.transfer.interface import TransferError
from disagg.worker.feed import BlockFeed
from disagg.worker.prefix_sources import PrefixSources
from disagg.worker.ranks import Ranks
from tests.support.checkpoints import random_prompt
from tests.support.workers import LAYOUT, STEP_TIME

FIRST, SECOND = random_prompt(100), random_prompt(150)


@pytest.fixture(scope="module")
def loaded(checkpoints):
    settings = EngineSettings(dtype="float32", num_kv_blocks=12, max_model_len=160, max_num_batched_tokens=256)
    return load_model(checkpoints("llama"), settings, host=HostUse(tier_bytes=None))


@pytest.fixture(params=[23, 100], ids=["copies the coldest", "copies early"])
def worker(loaded, request):
    loaded.cache.reset()
    ranks, prefixes, loop, speed = Ranks(loaded.executor), PrefixIndex(256), asyncio.new_event_loop(), [STEP_TIME]
    metrics, wake = TierMetrics(CollectorRegistry()), Mock()
    tiers = Tiers(loaded.cache, ranks, metrics, lambda *span: speed[0].prompt_seconds(*span, 256), wake)
    loop.run_until_complete(tiers.open_host(request.param * loaded.cache.layout.block_bytes, 160))
    engine = Engine(loaded.executor, lambda: loaded.scheduler(prefix_source=PrefixSources(tiers)))
    scheduler = engine.scheduler
    feed = BlockFeed(scheduler.cache.pool, lambda _, events: prefixes.apply(events, 0), tiers.host[0])
    feed.subscribe(b"router", 0)

    async def submit(prompt, max_tokens=5):
        job = engine.card.job(prompt, SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True))
        scheduler.submit(sequence := Sequence("", job))
        engine.step()
        return sequence

    async def finish(sequence):
        while sequence.state is not State.ENDED or not scheduler.idle:
            engine.step()
            await asyncio.sleep(0)
        return sequence

    async def save():
        tiers.save_some()
        while tiers.is_saving:
            await asyncio.sleep(0.001)
        feed.on_tick(0)

    async def reply(prompt):
        sequence = await finish(await submit(prompt))
        await save()
        return sequence

    yield SimpleNamespace(**locals(), run=loop.run_until_complete)
    assert scheduler.cache.pool.num_held == tiers.host[0].num_held == 0
    loop.close()


def test_a_prefix_returns_unless_recomputing_is_quicker_and_the_router_knows_where_it_is(worker):
    first, _ = (worker.run(worker.reply(prompt)) for prompt in (FIRST, SECOND))
    chain = Chain(hints(first.kv.hashes))
    assert worker.prefixes.blocks_held(chain) == (6, 6, 2)
    again = worker.run(worker.reply(FIRST))
    assert (again.tokens, again.kv.num_hit_tokens, worker.prefixes.blocks_held(chain).in_pool) == (first.tokens, 96, 6)
    worker.run(worker.reply(SECOND))
    worker.speed[0] = StepTime(0, 0, 1e-12, 0, 0, 0)
    assert worker.run(worker.reply(FIRST)).kv.num_hit_tokens == 32


def test_a_block_that_is_evicted_while_it_is_being_saved_is_not_kept(worker):
    async def main():
        first, gate, order = await worker.finish(await worker.submit(FIRST)), asyncio.Event(), worker.ranks.command

        async def held_up(*arguments):
            await gate.wait()
            return await order(*arguments)

        worker.ranks.command, saving = held_up, asyncio.create_task(worker.save())
        await asyncio.sleep(0.01)
        await worker.finish(await worker.submit(SECOND))
        gate.set()
        await saving
        again = await worker.reply(FIRST)
        assert (again.tokens, again.kv.num_hit_tokens) == (first.tokens, 32)

    worker.run(main())


def test_blocks_that_are_being_loaded_stay_held_when_their_request_leaves(worker):
    async def main():
        for prompt in (FIRST, SECOND):
            await worker.reply(prompt)
        worker.scheduler.release(sequence := await worker.submit(FIRST))
        assert sequence.is_loading and worker.scheduler.cache.pool.num_held == 7
        while sequence.is_loading:
            await asyncio.sleep(0.001)

    worker.run(main())


with_room_for_six_conversations = pytest.mark.parametrize("worker", [24], indirect=True)


async def fill_and_start_another(worker):
    """Six idle conversations of four blocks each, and a seventh that runs."""
    idle = [await worker.reply(random_prompt(75, seed)) for seed in range(1, 7)]
    running = await worker.submit(random_prompt(75, 7))
    await worker.save()
    return idle, running


def blocks_in_host(worker, sequences):
    return [sum(key in worker.tiers.host for key in sequence.kv.hashes) for sequence in sequences]


@with_room_for_six_conversations
def test_a_full_tier_evicts_no_conversation_for_blocks_that_the_pool_must_keep(worker):
    async def main():
        idle, running = await fill_and_start_another(worker)
        assert blocks_in_host(worker, [*idle, running]) == [4, 4, 4, 4, 4, 4, 0]
        await worker.finish(running)
        await worker.save()
        assert blocks_in_host(worker, [*idle, running]) == [0, 4, 4, 4, 4, 4, 4]
        await worker.reply(SECOND)
        again = await worker.reply(running.tokens[:75])
        assert (again.tokens, again.kv.cached_by_tier) == (running.tokens, {"pool": 32, "host": 32})

    worker.run(main())


@with_room_for_six_conversations
def test_a_running_conversations_copy_makes_room_for_one_that_has_ended(worker):
    async def main():
        idle, ended = await fill_and_start_another(worker)
        resumed = await worker.submit(idle[0].tokens[:75], max_tokens=20)
        while ended.state is not State.ENDED or resumed.is_loading:
            worker.engine.step()
            await asyncio.sleep(0)
        await worker.save()
        assert blocks_in_host(worker, [*idle, ended]) == [0, 4, 4, 4, 4, 4, 4]
        await worker.finish(resumed)
        await worker.save()
        assert blocks_in_host(worker, [resumed, idle[1]]) == [5, 0]

    worker.run(main())


@with_room_for_six_conversations
@pytest.mark.parametrize("why", ["it has long been idle", "it has moved away"])
def test_a_conversation_that_is_unlikely_to_return_is_evicted_and_nothing_is_written_back(worker, monkeypatch, why):
    async def main():
        idle = [await worker.reply(random_prompt(75, seed)) for seed in range(1, 7)]
        if why == "it has moved away":
            for key in idle[0].kv.hashes:
                worker.tiers.host[0].demote(key)
        else:
            monkeypatch.setattr("disagg.offload.host_tier.time", Mock(monotonic=lambda: time.monotonic() + 601))
        running = await worker.submit(random_prompt(75, 7))
        await worker.save()
        assert blocks_in_host(worker, [*idle, running]) == [0, 4, 4, 4, 4, 4, 4]
        await worker.finish(running)
        assert worker.scheduler.cache.pool.num_held == 0

    worker.run(main())


@with_room_for_six_conversations
def test_others_wait_for_blocks_that_are_being_written_back_and_none_is_preempted(worker):
    async def main():
        _, ended = await fill_and_start_another(worker)
        growing, waiting = await worker.submit(random_prompt(90, 8), max_tokens=60), await worker.submit(SECOND)
        for _ in range(80):
            worker.engine.step()
        assert (ended.state, waiting.state, len(growing.tokens)) == (State.ENDED, State.WAITING, 8 * 16 + 1)
        worker.wake.reset_mock()
        await worker.save()
        assert worker.wake.called and blocks_in_host(worker, [ended]) == [4]
        while waiting.state is not State.ENDED:
            worker.engine.step()
            await worker.save()
        assert (len(growing.tokens), worker.scheduler.preemptions) == (150, 0)

    worker.run(main())


@with_room_for_six_conversations
def test_blocks_return_to_the_pool_when_writing_them_back_fails(worker):
    async def main():
        _, running = await fill_and_start_another(worker)
        await worker.finish(running)
        assert worker.scheduler.cache.pool.num_held == 4
        worker.ranks.command = Mock(side_effect=TransferError("the bus is broken"))
        await worker.save()
        assert (worker.scheduler.cache.pool.num_held, blocks_in_host(worker, [running])) == (0, [0])

    worker.run(main())


def test_memory_is_pinned_in_parts_while_it_is_in_use_and_no_copy_spans_two(monkeypatch):
    """The GPU's path, over a stand-in for the driver that refuses what the real one does."""
    pinned, storage = [], KVStorage(LAYOUT, 20, torch.device("cpu"))

    def pin(memory, device):
        assert memory.data_ptr() % 4096 == 0 and all(memory.data_ptr() >= end for _, end in pinned)
        pinned.append((memory.data_ptr(), memory.data_ptr() + memory.nbytes))
        return lambda: None

    def copy_many(destinations, sources, sizes, stream):
        for *ends, size in zip(destinations.tolist(), sources.tolist(), sizes.tolist(), strict=True):
            assert any(start <= at and at + size <= end for at in ends for start, end in pinned)
            ctypes.memmove(*ends, size)

    monkeypatch.setattr(host_memory, "cuda", Mock(pin=pin, copy_many=copy_many))
    monkeypatch.setattr(host_memory, "PIN_BYTES", 5 * 4096)  # two and a half blocks
    monkeypatch.setattr(torch.cuda, "Event", Mock())
    host, pool = host_memory.HostBlocks(storage, 11), storage.rows.view(22, -1).random_()
    host._streams, expected = [Mock(), Mock()], pool[:11].clone()
    for start, end in ((0, 3), (3, 4), (4, 11)):
        host.pin(end)
        host.copy(list(range(start, end)), list(range(start, end)), to_pool=False).result()
    host.copy(list(range(11)), list(range(9, 20)), to_pool=True).result()
    assert len(pinned) == 5 and torch.equal(pool[9:20], expected)


def test_the_host_tiers_size_follows_what_can_be_spared(monkeypatch):
    monkeypatch.setattr(sizing, "gpus_of_machine", lambda: 4)

    def gib(asked, pool_gib, device, sharers):
        pool_blocks = pool_gib * GIB // LAYOUT.block_bytes
        blocks = count_host_blocks(asked, 9 * GIB, CacheLayout.of(LAYOUT), pool_blocks, torch.device(device), sharers)
        return blocks * LAYOUT.block_bytes / GIB

    assert [gib(None, 50, "cuda", 2), gib(None, 1, "cpu", 1), gib(None, 3, "cpu", 2), gib(None, 9, "cpu", 1)] == [
        0.5,
        3.5,
        0.5,
        0,
    ]
    assert [gib(5 * GIB, 50, "cuda", 1), gib(0, 1, "cpu", 1)] == [5, 0]
    for asked in (1, 10 * GIB):
        with pytest.raises(DisaggError, match="--kv-host-cache-bytes"):
            gib(asked, 1, "cuda", 1)
