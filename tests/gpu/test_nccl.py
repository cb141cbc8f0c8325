"""Each kind of parallelism over real NCCL, with its collectives in CUDA graphs. The ranks share one card."""

import json
from contextlib import ExitStack

import pytest

from tests.support.checkpoints import assert_greedy_matches, random_prompt
from tests.support.cluster import SMALL, serve
from tests.support.fleet import SECRET
from tests.support.workers_live import Worker, ids

FLAGS = "--remote-prefill", "always", "--num-kv-blocks", 64, "--max-num-seqs", 4, "--max-num-batched-tokens", 64
HOST_TIER = "--kv-host-cache-bytes", 2**26  # or each test's workers would pin half of the machine's memory


@pytest.mark.parametrize(("prefill", "decode"), [(1, 2), (2, 1)])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"], ids=["dense", "MLA and experts"])
def test_a_hand_off_between_degrees_gives_transformers_logprobs(checkpoints, family, prefill, decode):
    source, prompts = checkpoints(family), [random_prompt(length) for length in (1, 150)]
    degrees = "--prefill-tensor-parallel-size", prefill, "--decode-tensor-parallel-size", decode
    with serve(source, "--device", "cuda:0,0", *degrees, *FLAGS, *HOST_TIER) as cluster:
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


EXPERTS, CONTEXT = ("--enable-expert-parallel",), ("--decode-context-parallel-size", 2)


@pytest.mark.parametrize(
    ("family", "shape", "machines"),
    [("qwen3_moe", EXPERTS, 1), ("llama-biased", CONTEXT, 1), ("mtp", CONTEXT, 1), ("mtp", EXPERTS + CONTEXT, 2)],
    ids=["experts", "GQA's context", "MLA's context", "both on two machines"],
)
def test_a_worker_of_any_shape_gives_transformers_logprobs_at_either_end(
    checkpoints, drafters, master_port, family, shape, machines
):
    source, drafting = drafters(family) if family == "mtp" else (checkpoints(family), None)
    flags = source, "--port", 0, "--device", "cuda:0,0", "--dtype", "float32", *SMALL, *HOST_TIER
    flags += ("--speculative-config", json.dumps(drafting)) if drafting else ()
    shape += "--tensor-parallel-size", 2, "--nnodes", machines, "--master-port", master_port
    with ExitStack() as stack:

        def start(*more, name):
            # NCCL lets two machines' ranks share a card only if it takes them for two hosts.
            env = {"DISAGG_CLUSTER_SECRET": SECRET, "NCCL_HOSTID": name, "NCCL_IB_DISABLE": "1"}
            (worker := stack.enter_context(Worker("decode", *flags, *more, env=env))).secret = SECRET
            return worker

        large, *_ = [start(*shape, "--node-rank", node, name=f"machine-{node}") for node in range(machines)]
        small = start(name="small").wait_until_ready()
        large.wait_until_ready()
        for prefill, decode in ((small, large), (large, small)):
            for prompt in (random_prompt(1), random_prompt(150)):
                tokens = decode.generate(prompt, prefill.peer, max_tokens=20, logprobs=0)
                assert tokens[0].origin.prefill_worker, decode.log
                assert_greedy_matches(source, prompt, ids(tokens), [own.sample.logprobs.chosen for own in tokens])
        steps = large.metrics()
        assert steps["disagg_steps_total{graph}"] > 0 == steps["disagg_steps_total{eager}"]
        assert "ProcessGroupNCCL" not in large.log
