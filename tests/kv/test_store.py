"""The shared store, with a real redis-server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import torch
import xxhash

from disagg.kvcache.storage import KVStorage
from disagg.offload.worker import Copy, Get, OffloadWorker, OpenArea, Put
from disagg.protocol.layout import KVLayout
from tests.support.checkpoints import random_prompt
from tests.support.cluster import SMALL, Process, read_metrics, serve, wait_for
from tests.support.devices import DEVICE
from tests.support.redis import redis_server

LAYOUT = KVLayout(kind="gqa", layers=2, heads=2, head_dim=64, dtype="bfloat16", block_size=16)
PROMPTS = [random_prompt(70 + seed % 5 * 9, seed) for seed in range(96)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(server, checkpoints):
    flags = "--remote-prefill", "always", "--kv-host-cache-bytes", 0, *SMALL, "--num-kv-blocks", 100
    with serve(checkpoints("llama"), *flags, env={"DISAGG_KV_STORE": server.url}) as cluster:
        yield cluster
        assert "open-sesame" not in cluster.process.log


def offloader_on(server, **changes):
    storage = KVStorage(msgspec.structs.replace(LAYOUT, **changes), 8, DEVICE)
    (offloader := OffloadWorker(storage)).handle(OpenArea("store", 4, server.url)).result()
    storage.rows.random_()
    storage.rows.sum().item()  # which waits for that
    return offloader, storage.rows.view(10, -1)


@pytest.mark.parametrize("changes", [{}, {"format": "fp8"}, {"format": "kvarn4", "block_size": 128}], ids=str)
def test_loading_changes_no_byte_of_any_other_block(server, changes):
    (writer, theirs), (reader, ours) = offloader_on(server, **changes), offloader_on(server, **changes)
    hashes, expected = [b"a", b"b", b"c"], ours.clone()
    writer.handle(Copy("store", [0, 1, 2], [5, 6, 1], to_pool=False)).result()
    writer.handle(Put([0, 1, 2], hashes)).result()
    assert reader.handle(Get([3, 0, 1, 2], [*hashes, b"unknown"])).result() == (3, False)
    reader.handle(Copy("store", [3, 0, 1], [7, 2, 3], to_pool=True)).result()
    expected[[7, 2, 3]] = theirs[[5, 6, 1]]
    assert torch.equal(ours, expected)
    for other in ({"shard": (1, 2)}, {"dtype": "float16"}, {"layers": 1, "heads": 4}):
        assert offloader_on(server, **changes | other)[0].handle(Get([0], hashes[:1])).result() == (0, False)


def test_an_entry_of_version_1_is_read_and_one_of_another_version_is_not(server):
    offloader, _ = offloader_on(server)
    key, block = b"disagg:ffb3d026a0d6cfb9:0102", bytes(range(256)) * 64
    for version, answer in ((b"\x01", (1, False)), (b"\x02", (0, True))):
        server.client.set(key, b"DKV" + version + xxhash.xxh3_128_digest(key + block) + block)
        assert offloader.handle(Get([0], [b"\x01\x02"])).result() == answer


def ask(cluster, prompts, **fields):
    """The replies, and the tokens of each that were not computed."""
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda prompt: cluster.post(prompt, max_tokens=6, **fields).json(), prompts))
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    return [reply["choices"][0]["token_ids"] for reply in replies], cached


def total(cluster, name):
    return sum(read_metrics(worker["metrics_url"])[f"disagg_{name}"] for worker in cluster.workers())


def saved_by_prefill(cluster):
    """The size of the store does not show that the prompts are in it, since the decode worker writes to it too."""
    return cluster.metrics("prefill")["disagg_kv_tier_blocks_total{store}{saved}"]


def flush_pools(cluster):
    ask(cluster, [random_prompt(1000, seed) for seed in range(2)], cache_salt=os.urandom(4).hex())


def test_96_prefixes_outlive_every_worker(cluster, server):
    server.client.flushall()
    before = saved_by_prefill(cluster)
    first, cached = ask(cluster, PROMPTS)
    reusable = [(len(prompt) - 1) // 16 * 16 for prompt in PROMPTS]
    assert cached == [0] * 96
    wait_for(lambda: saved_by_prefill(cluster) - before == sum(reusable) // 16)
    for worker in (old := cluster.workers()):
        os.kill(worker["pid"], signal.SIGKILL)
    wait_for(lambda: len({w["id"] for w in cluster.workers()} - {w["id"] for w in old}) == 2, timeout=200)
    assert ask(cluster, PROMPTS) == (first, reusable)
    assert total(cluster, "prompt_tokens_total{computed}") == sum(map(len, PROMPTS)) - sum(reusable)
    assert ask(cluster, PROMPTS[:4], cache_salt="another tenant") == (first[:4], [0] * 4)
    cluster.assert_at_rest()


@pytest.mark.parametrize("trouble", ["damaged", "full", "frozen", "gone"])
def test_a_store_in_trouble_costs_only_a_recompute(cluster, server, trouble):
    def works():
        """A worker pauses after a failure, and must then try again."""
        salt = os.urandom(4).hex()
        ask(cluster, PROMPTS[:1], cache_salt=salt)
        flush_pools(cluster)
        return ask(cluster, PROMPTS[:1], cache_salt=salt)[1] == [64]

    wait_for(works, timeout=60, pause=0.5)
    expected, _ = ask(cluster, PROMPTS[:8], cache_salt=trouble)
    flush_pools(cluster)
    reason = {"damaged": "damaged", "full": "save"}.get(trouble, "load")
    before = total(cluster, name := f"kv_store_failures_total{{{reason}}}")
    if trouble == "damaged":
        for index, key in enumerate(server.client.keys()):
            value = server.client.get(key)
            server.client.set(key, value[:-1] + bytes([value[-1] ^ 1]) if index % 2 else value[:99])
    elif trouble == "full":
        server.client.flushall()
        server.client.config_set("maxmemory", 1)
    else:
        server.popen.send_signal(signal.SIGSTOP if trouble == "frozen" else signal.SIGKILL)
    try:
        assert ask(cluster, PROMPTS[:8], cache_salt=trouble) == (expected, [0] * 8)
        wait_for(lambda: total(cluster, name) > before)
        cluster.assert_at_rest()
    finally:
        if trouble != "gone":
            server.popen.send_signal(signal.SIGCONT)
            server.client.config_set("maxmemory", 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["http://a:secret@b"], "must be like redis://"), (["redis://a", "--no-enable-prefix-caching"], "leave out")],
)
def test_a_wrong_flag_is_refused_before_the_model_loads(flags, message):
    with Process("decode", "no-such-model", "--port", 0, "--kv-store", *flags) as process:
        assert process.popen.wait(120) == 1 and message in process.log and "secret" not in process.log
