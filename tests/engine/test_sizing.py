import logging

import pytest

from disagg import LLM
from disagg.config.errors import DisaggError
from disagg.engine.startup.meters import GIB, cgroup_room, usable_cores

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # layers, key heads, key and value, tokens, width, float32


@pytest.fixture
def start(checkpoints):
    return lambda **settings: LLM(checkpoints("llama"), device="cpu", **settings)._engine


def test_a_cpu_pool_takes_one_gib_and_the_table_says_so(start, caplog):
    with caplog.at_level(logging.INFO, "disagg"):
        engine = start()
    assert engine.scheduler.cache.pool.num_blocks * BLOCK_BYTES == GIB
    rows = {line.split()[0]: line for line in caplog.messages[-1].splitlines()[1:]}
    assert {"weights", "step", "graphs", "buffers", "pool", "tokens"} <= set(rows)
    assert "1.00 GiB" in rows["pool"] and f"{GIB // BLOCK_BYTES * 16:,}" in rows["tokens"]


def test_a_pool_may_be_given_in_bytes_or_blocks(start):
    assert start(kv_cache_memory_bytes=100 * BLOCK_BYTES + 5).scheduler.cache.pool.num_blocks == 100
    assert start(num_kv_blocks=70).scheduler.cache.pool.num_blocks == 70


def test_minus_one_takes_the_longest_context_that_fits(start):
    assert start(num_kv_blocks=20, max_model_len=-1).card.max_model_len == 320
    assert start(num_kv_blocks=200, max_model_len=-1).card.max_model_len == 1024


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_kv_blocks": 20, "max_model_len": 321}, "--max-model-len 320"),
        ({"num_kv_blocks": 20}, "--max-model-len 320"),
        ({"max_model_len": 1025}, "at most 1024"),
        ({"kv_cache_memory_bytes": 100}, "less than one block"),
        ({"kv_cache_memory_bytes": 2**50}, "too little memory.*lower --kv-cache-memory-bytes"),
        ({"block_size": 0}, "--block-size 0"),
        ({"misspelt": 1}, "--misspelt"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(start, settings, message):
    with pytest.raises(DisaggError, match=message):
        start(**settings)


def test_a_cgroups_limit_shrinks_the_pool_and_then_refuses(start, monkeypatch):
    monkeypatch.setattr("disagg.engine.startup.meters.cgroup_room", lambda: [GIB])
    assert 0 < start().runner.storages[0].tensor.nbytes < 0.6 * GIB
    for room, message in [(2**28, "before any KV"), (2**10, "the weights")]:
        monkeypatch.setattr("disagg.engine.startup.meters.cgroup_room", lambda room=room: [room])
        with pytest.raises(DisaggError, match=f"too little memory.*{message}"):
            start()


def test_cgroup_limits_are_read_at_every_level_and_may_be_absent(tmp_path):
    root, membership = tmp_path / "cgroup", tmp_path / "membership"
    assert cgroup_room(root, membership) == []
    assert usable_cores(root, membership) >= 1
    files = {
        "pod/memory.max": "1000\n",
        "pod/memory.stat": "anon 300\nfile 600\n",
        "pod/cpu.max": "150000 100000\n",
        "pod/app/memory.max": "max\n",
        "pod/app/memory.stat": "anon 5\n",
        "memory/old/memory.limit_in_bytes": "500\n",
        "memory/old/memory.stat": "total_rss 100\n",
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    membership.write_text("4:memory:/old\n0::/pod/app\n")
    assert sorted(cgroup_room(root, membership)) == [400, 700]
    assert usable_cores(root, membership) == 1
