"""Published models' shapes with made-up weights, on a GPU of 80 GB."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from benchmarks.shapes import AWQ, save_shape
from tests.support.cluster import serve
from tests.support.devices import ON_GPU

pytestmark = pytest.mark.skipif(
    not ON_GPU or torch.cuda.get_device_properties(0).total_memory < 75 * 2**30, reason="needs a GPU of 80 GB"
)


def used_memory():
    free, total = torch.cuda.mem_get_info()
    return (total - free) / total


@contextmanager
def watching_memory(peaks):
    stop = threading.Event()

    def watch():
        while not stop.wait(0.01):
            peaks.append(used_memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def run_streams(cluster, lengths, max_tokens):
    """Seven in eight use all that the sampler has."""
    costly = {"temperature": 1, "top_k": 50, "top_p": 0.9, "logprobs": 20, "logit_bias": {1: 1}, "presence_penalty": 1}

    def run(index):
        prompt = random.Random(index).choices(range(100_000), k=lengths[index])
        with cluster.stream(prompt, max_tokens=max_tokens, **(costly if index % 8 else {})) as (response, tokens):
            return "x-disagg-prefill" in response.headers, len(list(tokens))

    with ThreadPoolExecutor(len(lengths)) as threads:
        return list(threads.map(run, range(len(lengths))))


@pytest.mark.parametrize(
    ("shape", "token_bytes", "transport"),
    [("llama-8b", 32 * 8 * 2 * 128 * 2, "tcp"), ("deepseek-v2-lite", 27 * 576 * 2, "tcp")],
)
def test_64_streams_through_kernels_graphs_and_the_handoff(shape, token_bytes, transport, tmp_path):
    lengths = [1, 16, 17, 9000, *(random.Random(seed).randrange(2, 1500) for seed in range(60))]
    flags = "--load-format", "dummy", "--remote-prefill", "always", "--kv-transport", transport, "--max-model-len", -1
    before, peaks = used_memory(), []
    options = {"dtype": "bfloat16", "env": {"TRITON_CACHE_DIR": str(tmp_path)}}
    with watching_memory(peaks), serve(save_shape(shape, with_tokenizer=True), *flags, **options) as cluster:
        compiled = files_in(tmp_path)
        assert run_streams(cluster, lengths, 96) == [(True, 96)] * 64
        cluster.assert_at_rest()
        decode = cluster.metrics("decode")
        print(cluster.process.log, f"peak memory {max(peaks) - before:.4f}")
    assert decode["disagg_prompt_tokens_total{computed}"] == decode["disagg_preemptions_total"] == 0
    assert (
        decode[f"disagg_kv_received_bytes_total{{{transport}}}"] == sum(-(-n // 16) * 16 for n in lengths) * token_bytes
    )
    assert decode["disagg_steps_total{graph}"] > 0 == decode["disagg_steps_total{eager}"]
    assert compiled and files_in(tmp_path) == compiled
    assert max(peaks) - before <= 0.9


@pytest.mark.parametrize(
    ("quantization", "more", "token_bytes"),
    [(None, (), 2**17), (AWQ, ("--kv-cache-dtype", "kvarn4", "--speculative-config", '{"method": "ngram"}'), 35_840)],
    ids=["plain", "packed"],
)
def test_the_worst_load_stays_within_the_memory_and_compiles_nothing(quantization, more, token_bytes, tmp_path):
    lengths = [*(2**power + odd for power in range(14) for odd in (0, 1)), 40_000, *range(3, 230)]
    before, peaks = used_memory(), []
    options = {"dtype": "bfloat16", "env": {"TRITON_CACHE_DIR": str(tmp_path)}}
    flags = "--load-format", "dummy", "--prefill", 0, *more
    with watching_memory(peaks), serve(save_shape("llama-8b", True, quantization), *flags, **options) as cluster:
        compiled = files_in(tmp_path)
        with ThreadPoolExecutor(1) as later:
            # Long prompts arrive while the batch is full of streams.
            streams = later.submit(run_streams, cluster, lengths[::-1], 64)
            run_streams(cluster, [8191, 3000, 20_000], 2)
            assert streams.result() == [(False, 64)] * 256
        pool = cluster.metrics("decode")["disagg_kv_capacity_tokens"] * token_bytes / torch.cuda.mem_get_info()[1]
        unused = 0.9 - (max(peaks) - before)
        print(
            cluster.process.log, f"peak memory {max(peaks) - before:.4f}, pool {pool / (pool + unused):.4f} of the most"
        )
    assert compiled and files_in(tmp_path) == compiled
    assert 0 <= unused <= 0.03 * (pool + unused)
