"""Real workers, whose windowed layers ship, hold and offload only their window."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import assert_greedy_matches, byte_tokenizer, random_model, random_prompt
from tests.support.cluster import serve, wait_for
from tests.support.faulty import POISON
from tests.support.fleet import start_fleet
from tests.support.redis import redis_server
from tests.support.workers_live import ids, start_workers

WINDOW, LENGTH, BLOCK = 512, 16_384, 16


@torch.inference_mode()
def assert_matches_transformers(source, prompt, tokens, logprobs):
    """The prompt goes through transformers in parts, since its attention matrix would take gigabytes."""
    model, cache = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), None
    for part in torch.tensor([prompt[:-1]]).split(1024, dim=1):
        cache = model(part, past_key_values=cache, use_cache=True, logits_to_keep=1).past_key_values
    logits = model(torch.tensor([prompt[-1:] + tokens[:-1]]), past_key_values=cache).logits[0]
    expected = logits.log_softmax(dim=-1)[range(len(tokens)), tokens]
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("name", "full_layers"), [("mistral", 0), ("qwen2", 1)])
def test_a_16k_request_ships_and_holds_its_window_and_survives_its_worker(tmp_path, name, full_layers):
    source, prompt = str(tmp_path / name), random_prompt(LENGTH)
    random_model(name, sliding_window=WINDOW, max_position_embeddings=17_000).save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    flags = "--num-kv-blocks", 2200, "--max-num-batched-tokens", 512, "--max-num-seqs", 4, "--kv-host-cache-bytes", 0

    def windows(whole_blocks):
        """How many times its window each windowed layer has, given the blocks of both layers together."""
        return (2 * whole_blocks - full_layers * LENGTH / BLOCK) / (2 - full_layers) / (WINDOW / BLOCK)

    with start_fleet(source, tmp_path, ["prefill0", "decode0", "decode1"], *flags) as fleet:
        fleet.restore(router := fleet.router("--remote-prefill", "always"))
        for worker in ("decode0", "decode1"):
            fleet.order(worker, "sluggish")
        body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, "logit_bias": {POISON: -100}, "max_tokens": 60}
        body |= {"return_token_ids": True, "logprobs": 0}
        with router.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            choices = (json.loads(line[6:])["choices"][0] for line in response.iter_lines() if line[:7] == "data: {")
            head = [next(choices) for _ in range(3)]
            decode = fleet.workers[first := fleet.named(response.headers["x-disagg-decode"])]
            shipped = decode.received_bytes() / (decode.info.identity.token_bytes * BLOCK)
            held = decode.metrics()["disagg_kv_blocks{active}"]
            print(f"{name}: shipped {windows(shipped):.3f} and held {windows(held):.3f} times the window")
            assert 1 <= windows(shipped) <= 1.3 and 1 <= windows(held) <= 1.3
            fleet.signal(first, signal.SIGKILL)
            for worker in ("decode0", "decode1"):
                fleet.order(worker, "")
            choices = [*head, *choices]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        logprobs = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
        assert len(tokens) == 60 and router.metrics()["disagg_resumes_total{worker_lost}"] == 1

        reply = router.http.post("/v1/completions", json=body | {"prompt": prompt + tokens, "max_tokens": 8}).json()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == LENGTH + 48
        (turn,) = reply["choices"]
        assert router.metrics("decode")["disagg_prompt_tokens_total{computed}"] == 0
        router.assert_at_rest()
    assert_matches_transformers(
        source, prompt, tokens + turn["token_ids"], logprobs + turn["logprobs"]["token_logprobs"]
    )


@pytest.mark.slow
def test_16k_requests_that_preempt_each_other_give_the_logprobs_of_transformers(tmp_path):
    source = str(tmp_path)
    random_model("qwen2", sliding_window=WINDOW, max_position_embeddings=17_000).save_pretrained(source)
    prompts = [random_prompt(LENGTH, seed) for seed in range(2)]
    flags = (
        "--num-kv-blocks",
        1064,
        "--max-model-len",
        16_800,
        "--max-num-batched-tokens",
        512,
        "--kv-host-cache-bytes",
        0,
    )
    with start_workers({"decode": ("decode", source)}, *flags) as started, ThreadPoolExecutor(2) as threads:
        decode = started["decode"]
        replies = list(threads.map(lambda prompt: decode.generate(prompt, max_tokens=400, logprobs=0), prompts))
        assert decode.metrics()["disagg_preemptions_total"] > 0
    for prompt, tokens in zip(prompts, replies, strict=True):
        assert_matches_transformers(source, prompt, ids(tokens), [token.sample.logprobs.chosen for token in tokens])


def cached_tokens(worker, source, prompt, peer=None):
    """The size of the prompt's hit, once its reply has been checked."""
    tokens = worker.generate(prompt, peer, "one salt", logprobs=0)
    assert_greedy_matches(source, prompt, ids(tokens), [token.sample.logprobs.chosen for token in tokens])
    assert bool(tokens[0].origin.prefill_worker) == bool(peer)
    return tokens[0].origin.cached_tokens


SMALL = "--device", "cpu", "--num-kv-blocks", 24, "--max-model-len", 320, "--max-num-batched-tokens", 64


def test_several_groups_cross_between_two_degrees_and_come_back_from_the_host(checkpoints):
    source, prompt = checkpoints("ministral-uneven"), random_prompt(200)
    roles = {"prefill": ("prefill", source), "decode": ("decode", source, "--tensor-parallel-size", 2)}
    flags = *SMALL, "--kv-transport", "tcp", "--kv-host-cache-bytes", 2 * 10**7
    with start_workers(roles, *flags, env={"OMP_NUM_THREADS": "1"}) as started:
        decode, peer = started["decode"], started["prefill"].peer
        prompts = [prompt[:1], prompt, prompt + prompt[:30], prompt[:120] + prompt[:40]]
        assert [cached_tokens(decode, source, each, peer) for each in prompts] == [0, 0, 192, 112]
        for seed in range(3):
            cached_tokens(decode, source, random_prompt(300, seed))
        assert cached_tokens(decode, source, prompt) == 192
        assert decode.metrics()["disagg_kv_tier_blocks_total{host}{loaded}"] > 0


@pytest.mark.parametrize(("name", "blocks"), [("mistral", 2), ("qwen2", 12 + 2)])
def test_only_the_window_is_loaded_from_the_store(checkpoints, tmp_path, name, blocks):
    source, prompt = checkpoints(name), random_prompt(200)
    with redis_server(tmp_path) as server:
        flags = *SMALL, "--kv-host-cache-bytes", 0, "--kv-store", server.url
        with start_workers({"writer": ("decode", source), "reader": ("decode", source)}, *flags) as started:
            assert cached_tokens(started["writer"], source, prompt) == 0
            wait_for(lambda: server.client.dbsize() >= 12 * len(started["writer"].info.identity.layouts))
            assert cached_tokens(started["reader"], source, prompt + prompt[:50]) == 192
            assert started["reader"].metrics()["disagg_kv_tier_blocks_total{store}{loaded}"] == blocks


@pytest.mark.parametrize(("name", "longest"), [pytest.param("mistral", 1500, marks=pytest.mark.slow), ("qwen2", 1120)])
def test_a_request_longer_than_the_pools_tokens_is_placed_at_once_and_hits_next_time(tmp_path, name, longest):
    """The pools have 640 tokens. Qwen2's windowed layer counts as ten blocks, which leaves its full layer seventy."""
    source, prompt = str(tmp_path / name), random_prompt(longest - 60)
    random_model(name, sliding_window=24, max_position_embeddings=1500).save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    flags = "--num-kv-blocks", 40, "--max-model-len", -1, "--max-num-batched-tokens", 256, "--kv-host-cache-bytes", 0
    # A router that found no room would wait for several times this target.
    with serve(source, *flags, "--remote-prefill", "always", "--ttft-target", 200) as cluster:
        assert cluster.http.get("/v1/models").json()["data"][0]["max_model_len"] == longest
        for _ in range(2):
            response = cluster.post(prompt, max_tokens=30, logprobs=0).raise_for_status()
            (choice,) = response.json()["choices"]
            assert "x-disagg-prefill" in response.headers
            assert_matches_transformers(source, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
            prompt = prompt + choice["token_ids"]
        assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > longest - 100
        cluster.assert_at_rest()
