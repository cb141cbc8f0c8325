"""KDA's states and MLA's blocks in the shared store, with a real redis-server."""

import os
import signal

import pytest
import torch

from disagg import LLM
from disagg.offload.worker import Copy, Get, OffloadWorker, OpenArea, Put
from tests.kv.test_store import ask, saved_by_prefill, total
from tests.support.checkpoints import random_prompt
from tests.support.cluster import SMALL, serve, wait_for
from tests.support.redis import redis_server

PROMPTS = [random_prompt(130 + seed % 5 * 9, seed) for seed in range(96)]  # long enough for a state to be saved


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server


def test_a_padded_state_moves_as_one_region_and_loading_changes_no_other_block(checkpoints, server):
    engine = LLM(checkpoints("kimi_linear"), num_kv_blocks=64, max_num_seqs=4)._engine
    _, state = engine.runner.layout.storages
    assert state.row_bytes > 4 * (state.head_dim + state.history_width) and engine.runner.layout.block_size == 16
    for storage in engine.runner.storages:
        (offloader := OffloadWorker(storage)).handle(OpenArea("store", 4, server.url)).result()
        blocks, before = (
            storage.rows.random_().view(-1, storage.layout.block_rows * storage.rows.shape[1]),
            server.client.dbsize(),
        )
        expected = blocks.clone()
        offloader.handle(Copy("store", [0, 1], [5, 1], to_pool=False)).result()
        offloader.handle(Put([0, 1], [b"a", b"b"])).result()
        assert server.client.dbsize() == before + 2
        assert offloader.handle(Get([3, 2], [b"a", b"b"])).result() == (2, False)
        offloader.handle(Copy("store", [3, 2], [2, 7], to_pool=True)).result()
        expected[[2, 7]] = expected[[5, 1]]
        assert torch.equal(blocks, expected)


@pytest.mark.slow
def test_96_prefixes_outlive_every_worker(checkpoints, server):
    flags = "--remote-prefill", "always", "--kv-host-cache-bytes", 0, *SMALL, "--num-kv-blocks", 150
    server.client.flushall()
    with serve(checkpoints("kimi_linear"), *flags, env={"DISAGG_KV_STORE": server.url}) as cluster:
        first, cached = ask(cluster, PROMPTS)
        reusable = [(len(prompt) - 1) // 16 * 16 for prompt in PROMPTS]
        assert cached == [0] * 96
        wait_for(lambda: saved_by_prefill(cluster) == sum(reusable) // 16 + 96)  # and a state for each prompt
        for worker in (old := cluster.workers()):
            os.kill(worker["pid"], signal.SIGKILL)
        wait_for(lambda: len({w["id"] for w in cluster.workers()} - {w["id"] for w in old}) == 2, timeout=200)
        assert ask(cluster, PROMPTS) == (first, reusable)
        assert total(cluster, "prompt_tokens_total{computed}") == sum(map(len, PROMPTS)) - sum(reusable)
        cluster.assert_at_rest()
