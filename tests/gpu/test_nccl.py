"""Tensor parallelism over real NCCL, with its collectives in CUDA graphs. The ranks share one card."""

import pytest

from tests.support.checkpoints import assert_greedy_matches, random_prompt
from tests.support.cluster import serve

FLAGS = "--remote-prefill", "always", "--num-kv-blocks", 64, "--max-num-seqs", 4, "--max-num-batched-tokens", 64


@pytest.mark.parametrize(("prefill", "decode"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"], ids=["dense", "MLA and experts"])
def test_a_hand_off_between_degrees_gives_transformers_logprobs(checkpoints, family, prefill, decode):
    source, prompts = checkpoints(family), [random_prompt(length) for length in (1, 150)]
    degrees = "--prefill-tensor-parallel-size", prefill, "--decode-tensor-parallel-size", decode
    with serve(source, "--device", "cuda:0,0", *degrees, *FLAGS) as cluster:
        choices = [cluster.post(prompt, max_tokens=12, logprobs=0).json()["choices"][0] for prompt in prompts]
        cluster.assert_at_rest()
        metrics = {role: cluster.metrics(role) for role in ("prefill", "decode")}
        log = cluster.process.log
    for prompt, choice in zip(prompts, choices, strict=True):
        assert_greedy_matches(source, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    assert metrics["decode"]["disagg_prompt_tokens_total{transferred}"] == sum(map(len, prompts))
    assert metrics["decode"]["disagg_steps_total{graph}"] > 0 == metrics["decode"]["disagg_steps_total{eager}"]
    assert metrics["prefill"]["disagg_steps_total{graph}"] > 0
    assert "for each of 2 ranks" in log and "ProcessGroupNCCL" not in log  # which would be a warning from its monitor
