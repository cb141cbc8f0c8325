"""Packed blocks cross between real workers of unequal tensor-parallel degrees, and come back from the host tier."""

import pytest

from disagg import LLM, SamplingParams
from tests.support.checkpoints import random_prompt
from tests.support.cluster import wait_for
from tests.support.workers_live import ids, start_workers

# The pool's blocks, and the bytes of one: 2 layers of 2 heads of width 64.
FORMATS = {"kvarn4": (16, 4 * (128 * 64 + 6 * 192)), "fp8": (64, 4 * 16 * 132)}


@pytest.fixture(scope="module", params=FORMATS)
def setup(request, checkpoints):
    source, name = checkpoints("llama-wide"), request.param
    degrees, transport = ((1, 2), "tcp") if name == "kvarn4" else ((2, 1), "shm")
    commands = {
        role: (role, source, "--tensor-parallel-size", n)
        for role, n in zip(("prefill", "decode"), degrees, strict=True)
    }
    flags = "--kv-cache-dtype", name, "--num-kv-blocks", FORMATS[name][0], "--max-num-batched-tokens", 200
    llm = LLM(source, device="cpu", kv_cache_dtype=name, num_kv_blocks=64, enable_prefix_caching=False)

    def expected(prompt):
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids

    more = "--device", "cpu", "--kv-transport", transport
    with start_workers(commands, *flags, *more, env={"OMP_NUM_THREADS": "1"}) as workers:
        yield name, workers["prefill"], workers["decode"], expected


@pytest.mark.parametrize(("length", "kvarn4_blocks"), [(1, 1), (125, 4), (128, 4), (161, 6), (256, 5), (700, 10)])
def test_kv_is_handed_off_in_its_quantised_format(setup, length, kvarn4_blocks):
    name, prefill, decode, expected = setup
    before, tokens = decode.received_bytes(), decode.generate(prompt := random_prompt(length), prefill.peer)
    assert tokens[0].origin.prefill_worker and ids(tokens) == expected(prompt)
    blocks = kvarn4_blocks if name == "kvarn4" else -(-length // 16)
    assert decode.received_bytes() - before == blocks * FORMATS[name][1]


def test_an_evicted_prefix_comes_back_from_the_host_and_only_the_rest_is_shipped(setup):
    name, prefill, decode, expected = setup
    prompt, loaded = random_prompt(650, seed=1), "disagg_kv_tier_blocks_total{host}{loaded}"
    for each in (prompt, random_prompt(1000)):
        saved = decode.metrics()[loaded.replace("loaded", "saved")]
        decode.generate(each, prefill.peer, salt="same")
        wait_for(lambda saved=saved: decode.metrics()[loaded.replace("loaded", "saved")] > saved)
    before, tokens = decode.received_bytes(), decode.generate(prompt, prefill.peer, salt="same")
    assert ids(tokens) == expected(prompt) and tokens[0].origin.cached_tokens == 640
    assert decode.received_bytes() - before == FORMATS[name][1]
    assert decode.metrics()[loaded] > 0 and prefill.metrics()[loaded] > 0
    assert "more tokens, for prefixes that are evicted" in decode.log
