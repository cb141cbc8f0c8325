"""An indexer's keys go wherever the KV goes. Every context here is several times the indexer's budget."""

import sys

import pytest

from tests.handoff.test_families import assert_matches
from tests.support.checkpoints import random_prompt
from tests.support.faulty import POISON
from tests.support.workers_live import ids, start_workers

# Blocks of 5 tokens end inside groups of 3 and of 4, and so do chunks of 29.
FLAGS = "--block-size", 5, "--max-num-batched-tokens", 29, "--num-kv-blocks", 100, "--max-model-len", 400
FLAGS += "--max-num-seqs", 4, "--kv-host-cache-bytes", 2**24
PARAMS = {"logprobs": 0, "logit_bias": {POISON: -100}, "max_tokens": 6}
FAMILIES = [
    "deepseek_v32",
    *(pytest.param(n, marks=pytest.mark.slow) for n in ("glm_moe_dsa", "qwen4", "qwen4_moe", "kimi_linear")),
]


def start(source, tmp_path, decode_ranks, plant=""):
    roles = {"prefill": ("prefill", source), "decode": ("decode", source, "--tensor-parallel-size", decode_ranks)}
    command = sys.executable, "-m", "tests.support.faulty", tmp_path / "orders"
    return start_workers(
        roles, "--device", "cpu", *FLAGS, command=command, env={"OMP_NUM_THREADS": "1", "PLANT": plant}
    )


def check(model, worker, prompt, *peer, **options):
    """Return how many of the prompt's tokens were cached."""
    tokens = worker.generate(prompt, *peer, salt="same", **PARAMS, **options)
    assert_matches(model, prompt, ids(tokens), [token.sample.logprobs.chosen for token in tokens])
    assert bool(tokens[0].origin.prefill_worker) == bool(peer)
    return tokens[0].origin.cached_tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_logprobs_are_transformers_after_a_hand_off_a_hit_a_fetch_and_an_eviction(checkpoints, tmp_path, name):
    source, prompt = checkpoints(name), random_prompt(147)
    prompt[60] = prompt[144] = 256  # an end token, at which n-grams start again
    with start(source, tmp_path, decode_ranks=2) as workers:
        prefill, decode = workers.values()
        assert check(source, decode, prompt, prefill.peer) == 0
        assert check(source, decode, prompt[:146] + random_prompt(20), prefill.peer) == 145

        check(source, prefill, other := random_prompt(148))
        check(source, decode, other, source=prefill.peer)
        assert decode.metrics()["disagg_cached_prompt_tokens_total{peer}"] == 145

        for seed in range(2):
            decode.generate(random_prompt(390, seed), max_tokens=1, logit_bias=PARAMS["logit_bias"])
        assert check(source, decode, [*other, 7]) == 145
        assert decode.metrics()["disagg_cached_prompt_tokens_total{host}"] > 100


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v32", "qwen4_moe"])
def test_they_are_not_if_the_indexers_keys_are_left_behind(checkpoints, tmp_path, name):
    with start(source := checkpoints(name), tmp_path, decode_ranks=1, plant="ship_no_index_keys") as workers:
        prefill, decode = workers.values()
        check(source, decode, random_prompt(147, 1))
        with pytest.raises(AssertionError, match="not close"):
            check(source, decode, random_prompt(147), prefill.peer)


def test_a_quantised_checkpoints_indexer_has_fp8_keys_beside_16_bit_kv_and_they_travel_too(checkpoints):
    source, prompt = checkpoints("deepseek_v32"), random_prompt(147)
    roles = {"prefill": ("prefill", source), "decode": ("decode", source)}
    with start_workers(roles, "--device", "cpu", *FLAGS, "--quantization", "fp8", "--dtype", "bfloat16") as workers:
        prefill, decode = workers.values()
        assert [(each.kind, each.format) for each in decode.info.identity.layouts] == [
            ("mla", "plain"),
            ("index", "fp8"),
        ]
        alone = decode.generate(prompt, salt="alone", **PARAMS)
        handed_off = decode.generate(prompt, prefill.peer, salt="handed off", **PARAMS)
        assert handed_off[0].origin.prefill_worker
        assert [token.sample for token in handed_off] == [token.sample for token in alone]
