"""The disk tier with a real engine and real files, which the tests damage, fill and hold up."""

import asyncio
import errno
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import xxhash
from prometheus_client import CollectorRegistry

from disagg.config.settings import EngineSettings
from disagg.engine.engine import Engine
from disagg.engine.sequence import Sequence, State
from disagg.engine.startup.build import load_model
from disagg.offload.disk import BlockFiles, claim_folder
from disagg.offload.tier import TierMetrics
from disagg.offload.tiers import Tiers
from disagg.protocol.sampling import SamplingParams
from disagg.worker.prefix_sources import PrefixSources
from disagg.worker.ranks import Ranks
from tests.support.checkpoints import random_prompt
from tests.support.workers import LAYOUT
from tests.support.workers_live import Worker

FIRST, SECOND = random_prompt(100), random_prompt(150)


@pytest.fixture(scope="module")
def loaded(checkpoints):
    settings = EngineSettings(dtype="float32", num_kv_blocks=10, max_model_len=160, max_num_batched_tokens=256)
    return load_model(checkpoints("llama"), settings)


@pytest.fixture
def start(loaded, tmp_path):
    """Each worker that it starts has an empty pool, and the folder of the one before."""

    @contextmanager
    def start(blocks=100):
        loaded.cache.reset()
        registry, loop = CollectorRegistry(), asyncio.new_event_loop()
        tiers = Tiers(loaded.cache, Ranks(loaded.executor), TierMetrics(registry), lambda *_: 0.1, lambda: None)
        loop.run_until_complete(tiers.open_disk(tmp_path, blocks * (loaded.cache.layout.block_bytes + 64), 1))
        engine = Engine(loaded.executor, lambda: loaded.scheduler(prefix_source=PrefixSources(tiers)))

        async def reply(prompt, waits_for_saves=True):
            job = engine.card.job(prompt, SamplingParams(temperature=0, max_tokens=5, ignore_eos=True))
            engine.scheduler.submit(sequence := Sequence("", job))
            while sequence.state is not State.ENDED or (tiers.is_saving and waits_for_saves):
                engine.step()
                tiers.save_some()
                await asyncio.sleep(0.001)
            return sequence.tokens, sequence.kv.num_hit_tokens

        def failures(reason):
            return registry.get_sample_value("disagg_kv_disk_failures_total", {"reason": reason})

        yield SimpleNamespace(reply=lambda *given: loop.run_until_complete(reply(*given)), failures=failures)
        loop.run_until_complete(asyncio.wait([*asyncio.all_tasks(loop), loop.create_task(asyncio.sleep(0.01))]))
        assert loaded.cache.pool.num_held == tiers.disk[0].num_held == 0
        tiers._disk_lock.release()
        loop.close()

    return start


def test_a_conversation_is_evicted_from_its_end_and_a_smaller_tier_keeps_to_its_size(start, loaded, tmp_path):
    with start(12) as worker:
        (expected, _), _ = worker.reply(FIRST), worker.reply(SECOND)
    with start(12) as worker:
        assert worker.reply(FIRST) == (expected, 48)
    with start(2) as worker:
        assert worker.reply(FIRST) == (expected, 32)
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 2 * (loaded.cache.layout.block_bytes + 64)


@pytest.mark.parametrize("damage", ["a flipped bit", "cut short", "noise for records", "swapped blocks", "deleted"])
def test_a_damaged_block_is_recomputed_and_written_again(start, loaded, tmp_path, damage):
    with start() as worker:
        expected, _ = worker.reply(FIRST)
    (blocks,), (records,), size = (
        tmp_path.glob("*/*.blocks"),
        tmp_path.glob("*/*.records"),
        loaded.cache.layout.block_bytes,
    )
    data = bytearray(blocks.read_bytes())
    if damage == "a flipped bit":
        data[2 * size + 9] ^= 1
    elif damage == "cut short":
        del data[2 * size + 9 :]
    elif damage == "swapped blocks":
        data[2 * size : 4 * size] = data[3 * size : 4 * size] + data[2 * size : 3 * size]
    elif damage == "noise for records":
        records.write_bytes(records.read_bytes()[:128] + np.random.default_rng(0).bytes(999))
    blocks.unlink() if damage == "deleted" else blocks.write_bytes(data)
    with start() as worker:
        assert worker.reply(FIRST) == (expected, 0 if damage == "deleted" else 32)
        assert worker.failures("damaged") == (damage != "noise for records")
    with start() as worker:
        assert worker.reply(FIRST) == (expected, 96)


def test_a_full_disk_is_still_read(start, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with start() as worker:
        first, _ = worker.reply(FIRST)
        monkeypatch.setattr(os, "pwrite", no_room)
        second, _ = worker.reply(SECOND)
        assert worker.reply(FIRST) == (first, 96) and worker.failures("save") == 1
        assert worker.reply(SECOND) == (second, 48)  # what the pool still has


def test_a_disk_that_hangs_holds_up_no_reply_and_its_late_read_harms_none(start, monkeypatch):
    with start() as worker:
        (expected, _), (other, _) = worker.reply(FIRST), worker.reply(SECOND)
    answers = threading.Event()
    for call in (os.preadv, os.pwrite):
        monkeypatch.setattr(os, call.__name__, lambda *given, call=call: answers.wait() and call(*given))
    with start() as worker:
        try:
            assert worker.reply(FIRST, False) == (expected, 0) and worker.failures("load") == 1
            assert worker.reply(SECOND, False) == (other, 0) and worker.failures("load") == 1  # it did not wait again
        finally:
            answers.set()
        assert worker.reply(SECOND) == (other, 144)


def test_files_of_version_1_are_read(tmp_path):
    key, block, memory = b"k" * 32, bytes(range(256)) * 32, np.zeros((1, 8192), np.uint8)
    record = b"\x20" + key + bytes(7) + (5).to_bytes(8, "little") + xxhash.xxh3_128_digest(b"\x01" + key + block)
    own, _ = claim_folder(tmp_path, [LAYOUT])
    (own / "target-gqa-rank0.blocks").write_bytes(bytes(8192) + block)
    (own / "target-gqa-rank0.records").write_bytes(bytes(64) + record)
    files = BlockFiles(own, LAYOUT, 9)
    assert (own.name, files.contents()) == ("v1-4d89cf51fb215169-0", [(1, key)])
    assert files.read([1], [key], memory, [0]) == [True] and memory.tobytes() == block


def test_workers_that_share_a_folder_each_get_a_part_that_others_cannot_read(tmp_path):
    (first, lock), (second, _held) = (claim_folder(tmp_path, [LAYOUT]) for _ in range(2))
    lock.release()
    assert claim_folder(tmp_path, [LAYOUT])[0] == first != second and first.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kv-disk-cache", __file__], "cannot be used (File exists)"),
        (["--kv-disk-cache-bytes", 10**9], "also give its folder"),
        (["--kv-disk-cache", "folder", "--no-enable-prefix-caching"], "leave out --no-enable-prefix-caching"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_model_loads(flags, message):
    with Worker("decode", "no-such-model", "--port", 0, *flags) as worker:
        assert worker.popen.wait(120) == 1 and message in worker.log and "Traceback" not in worker.log
