"""Real workers in float32. Wherever a prefix comes from, the reply is that of transformers, which caches nothing."""

import json
import os
import signal
from contextlib import ExitStack

import pytest

from tests.support.checkpoints import assert_greedy_matches, random_prompt
from tests.support.cluster import wait_for
from tests.support.redis import redis_server
from tests.support.workers_live import Worker, ids, start_workers

FLAGS = "--device", "cpu", "--dtype", "float32", "--max-model-len", 400, "--max-num-batched-tokens", 128
FLAGS += "--num-kv-blocks", 30, "--max-num-seqs", 2
ENV = {"OMP_NUM_THREADS": "1"}
MODELS = {"GQA": "llama", "MLA": "youtu", "window": "qwen2", "hybrid": "qwen3_5"}
PROMPT, HIT = random_prompt(200), 192
NO_HOST = "--kv-host-cache-bytes", 0


def ask(worker, model, prompt, salt, prefill=None, max_tokens=4, **more):
    """Where the cached tokens came from, once the reply has been checked."""
    tokens = worker.generate(prompt, prefill, salt, logprobs=0, max_tokens=max_tokens, **more)
    assert_greedy_matches(model, prompt, ids(tokens), [token.sample.logprobs.chosen for token in tokens])
    origin = tokens[0].origin
    assert sum(origin.cached_by_tier.values()) == origin.cached_tokens
    assert bool(origin.prefill_worker) == bool(prefill)
    return origin.cached_by_tier


def settle(worker):
    """Wait until it holds no block, and its tiers have stopped saving."""
    last = []

    def is_quiet():
        metrics = worker.metrics()
        last.append([count for name, count in metrics.items() if "tier_blocks_total" in name])
        return (
            last[-3:] == last[-1:] * 3 and not metrics["disagg_kv_blocks{active}"] + metrics["disagg_kv_blocks{leased}"]
        )

    wait_for(is_quiet)


def flush_pool(worker):
    settle(worker)
    for seed in range(5):
        worker.generate(random_prompt(380, seed), max_tokens=1)
        settle(worker)  # or it might refuse the next while it writes these blocks back


@pytest.mark.parametrize("kind", MODELS)
def test_a_reply_is_the_cold_one_on_a_prefix_from_a_peer_the_host_the_disk_or_the_store(checkpoints, tmp_path, kind):
    model, turn = checkpoints(MODELS[kind]), PROMPT + random_prompt(9)
    with redis_server(tmp_path) as store, ExitStack() as stack:
        disk = "--kv-disk-cache", tmp_path / "kv", "--kv-disk-cache-bytes", 10**8

        def start(*flags):
            flags = "--port", 0, "--kv-transport", "tcp", *FLAGS, *flags
            return stack.enter_context(Worker("decode", model, *flags, env=ENV))

        first, other = start(*disk, "--kv-store", store.url), start(*NO_HOST)
        first.wait_until_ready(), other.wait_until_ready()
        salts = ["peer's pool", "peer's host", "host", "disk", "peer's disk", "store"]
        assert ask(first, model, PROMPT, "peer's pool") == {}
        assert ask(other, model, turn, "another tenant", source=first.peer) == {}
        assert ask(other, model, turn, "peer's pool", source=first.peer) == {"peer": HIT}
        for salt in salts[1:]:
            assert ask(first, model, PROMPT, salt) == {}
            settle(first)
        flush_pool(first)
        assert ask(other, model, turn, "peer's host", source=first.peer) == {"peer": HIT}
        assert first.metrics()["disagg_kv_tier_blocks_total{host}{loaded}"] == 0  # its pool had no part in that
        assert ask(first, model, turn, "host") == {"host": HIT}

        first.popen.send_signal(signal.SIGKILL)
        first.popen.wait()
        replacement, reader = start(*disk), start("--kv-store", store.url)
        assert ask(replacement.wait_until_ready(), model, turn, "disk") == {"disk": HIT}
        assert ask(other, model, turn, "peer's disk", source=replacement.peer) == {"peer": HIT}
        assert ask(reader.wait_until_ready(), model, turn, "store", source=first.peer) == {"store": HIT}

        for worker in (other, replacement, reader):
            settle(worker)
        metrics = other.metrics()
        assert metrics["disagg_cached_prompt_tokens_total{peer}"] == 3 * HIT
        assert metrics["disagg_kv_load_bytes_per_second{peer}"] > 0
        assert metrics["disagg_kv_tier_blocks_total{peer}{loaded}"] > 0
        assert replacement.metrics()["disagg_kv_load_bytes_per_second{disk}"] > 0
        assert reader.metrics()["disagg_kv_fetch_failures_total{unreachable}"] == 1
        assert not any("Traceback" in worker.log for worker in (first, other, replacement, reader))


@pytest.mark.parametrize("kind", MODELS)
def test_a_reply_is_the_cold_one_on_a_prefix_that_was_written_back_to_a_full_host_tier(checkpoints, kind):
    host_bytes = {"GQA": 70 * 8192, "MLA": 70 * 5120, "window": 70 * 8192, "hybrid": 100 * 16384}[kind]
    model, flags = checkpoints(MODELS[kind]), ("--port", 0, *FLAGS, "--kv-host-cache-bytes", host_bytes)
    with Worker("decode", model, *flags, env=ENV) as worker:
        info = worker.wait_until_ready().info
        assert 2 * info.capacity_tokens <= info.host_capacity_tokens < 4 * 380
        flush_pool(worker)
        prompt = PROMPT
        for turn in range(3):
            saved = worker.metrics()["disagg_kv_tier_blocks_total{host}{saved}"]
            assert ask(worker, model, prompt, "same", max_tokens=100) == ({"host": HIT} if turn else {})
            settle(worker)
            assert worker.metrics()["disagg_kv_tier_blocks_total{host}{saved}"] - saved >= HIT // 16
            for seed in range(2):  # which push it out of the pool
                worker.generate(random_prompt(260, seed), max_tokens=1)
                settle(worker)
            prompt = PROMPT[:HIT] + random_prompt(9, turn)
        assert "Traceback" not in worker.log


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("mtp-hybrid", ()),
        pytest.param("youtu", ("--kv-transport", "tcp"), marks=pytest.mark.slow),
        pytest.param("ministral-uneven", (), marks=pytest.mark.slow),
        pytest.param("llama", ("--kv-transport", "nixl"), marks=pytest.mark.slow),
    ],
)
def test_prefixes_cross_between_two_degrees_from_the_pool_and_the_host(checkpoints, drafters, name, more):
    if "nixl" in more:
        pytest.importorskip("nixl")
    model, drafting = drafters(name) if name == "mtp-hybrid" else (checkpoints(name), None)
    more += ("--speculative-config", json.dumps(drafting)) if drafting else ()
    commands = {degree: ("decode", model, "--tensor-parallel-size", degree) for degree in (1, 2)}
    with start_workers(commands, *FLAGS, *more, env=ENV) as workers:
        hit = {"peer": HIT - 16 * bool(drafting)}  # a block of MTP's KV depends on the next one
        for source, receiver in ((workers[1], workers[2]), (workers[2], workers[1])):
            for is_flushed in (False, True):
                ask(source, model, PROMPT, salt := os.urandom(4).hex())
                if is_flushed:
                    flush_pool(source)
                assert ask(receiver, model, PROMPT, salt, source=source.peer) == hit


@pytest.mark.slow
def test_quantised_tiles_are_fetched_with_their_sink_blocks(checkpoints):
    model, prompt = checkpoints("llama-wide"), random_prompt(300)
    commands = dict.fromkeys("ab", ("decode", model, "--kv-cache-dtype", "kvarn4"))
    with start_workers(commands, *FLAGS, env=ENV) as workers:
        cold = workers["a"].generate(prompt, None, "salt")
        warm = workers["b"].generate(prompt, None, "salt", source=workers["a"].peer)
    assert (ids(warm), warm[0].origin.cached_by_tier) == (ids(cold), {"peer": 256})


@pytest.fixture(scope="module")
def hybrids(checkpoints):
    model = checkpoints("qwen3_5")
    with start_workers({role: (role, model) for role in ("prefill", "decode")}, *FLAGS, env=ENV) as workers:
        yield model, workers["prefill"], workers["decode"]


def test_a_prefill_worker_fetches_a_conversation_and_computes_only_its_new_message(hybrids):
    model, prefill, decode = hybrids
    ask(decode, model, PROMPT, "long message")
    before = prefill.metrics()["disagg_prompt_tokens_total{computed}"]
    ask(decode, model, PROMPT + random_prompt(150), "long message", prefill.peer, prefill_source=decode.peer)
    assert prefill.metrics()["disagg_prompt_tokens_total{computed}"] - before == 350 - HIT


def test_either_role_does_the_others_work_when_it_is_asked(hybrids):
    model, prefill, decode = hybrids
    assert ask(prefill, model, PROMPT, "swapped", decode.peer) == ask(prefill, model, PROMPT, "alone") == {}


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_hybrids_next_turn_hits_though_the_end_of_its_prompt_is_rewritten(hybrids, is_remote):
    """The first prompt ends with an opening of reasoning that crosses a block's edge, and the next turn drops it."""
    model, prefill, decode = hybrids
    messages, peer = PROMPT[:190], prefill.peer if is_remote else None
    for checkpoints, hit in (((), {}), ((190,), {"host": 176})):
        ask(decode, model, [*messages, 1, 2, 3, 4], salt := os.urandom(4).hex(), peer, checkpoints=checkpoints)
        flush_pool(decode)
        assert ask(decode, model, messages + random_prompt(40), salt) == hit


def test_a_frozen_source_costs_only_a_recompute(hybrids):
    model, prefill, decode = hybrids
    ask(prefill, model, PROMPT, "frozen")
    prefill.popen.send_signal(signal.SIGSTOP)
    try:
        assert ask(decode, model, PROMPT, "frozen", source=prefill.peer) == {}
    finally:
        prefill.popen.send_signal(signal.SIGCONT)
    assert decode.metrics()["disagg_kv_fetch_failures_total{timeout}"] == 1
    settle(prefill)
