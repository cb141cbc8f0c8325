"""A family through all that may happen to a request, from a prefill worker of one rank to decode workers of two."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.quant.packers import change_config
from tests.support.checkpoints import AS_PUBLISHED, LONG_TAIL, random_prompt, reference_logprobs
from tests.support.faulty import POISON
from tests.support.fleet import start_fleet

FLAGS = "--num-kv-blocks", 24, "--max-model-len", 256, "--max-num-seqs", 12, "--kv-host-cache-bytes", 0
BODY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0, "max_tokens": 40}
BODY["logit_bias"] = {POISON: -100}
OURS = [
    "gpt_oss",
    "gemma3",
    "gemma4",
    "gemma4-dense",
    "gemma4-shared-kv",
    "glm4_moe",
    "kimi_k2",
    "minimax_m2",
    "qwen3_next",
    "deepseek_v32",
    "glm_moe_dsa",
    "kimi_linear",
    "qwen4",
    "qwen4_moe",
]


def assert_matches(source, prompt, tokens, logprobs):
    expected = reference_logprobs(source, prompt, tokens)[range(len(tokens)), tokens]
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OURS, *LONG_TAIL, *AS_PUBLISHED])
def test_logprobs_are_transformers_when_cold_resumed_cached_and_preempted(checkpoints, tmp_path, name):
    source, prompt = checkpoints(name), random_prompt(100)
    served = shutil.copytree(source, tmp_path / "model")
    if name == "kimi_k2":  # which transformers knows only by another name
        change_config(served, model_type=name)
    with start_fleet(str(served), tmp_path, [], *FLAGS) as fleet:
        for worker, ranks in {"prefill0": 1, "decode0": 2, "decode1": 2}.items():
            fleet.start(worker, "--tensor-parallel-size", ranks)
        for worker in fleet.workers:
            fleet.join(worker)
            fleet.order(worker, "sluggish")
        fleet.restore(router := fleet.router("--remote-prefill", "always"))
        with router.http.stream("POST", "/v1/completions", json=BODY | {"prompt": prompt, "stream": True}) as response:
            choices = (json.loads(line[6:])["choices"][0] for line in response.iter_lines() if line[:7] == "data: {")
            head = [next(choices) for _ in range(3)]
            fleet.signal(fleet.named(response.headers["x-disagg-decode"]), signal.SIGKILL)
            for worker in fleet.workers:
                fleet.order(worker, "")
            choices = [*head, *choices]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        assert_matches(source, prompt, tokens, [v for choice in choices for v in choice["logprobs"]["token_logprobs"]])
        assert len(tokens) == 40 and router.metrics()["disagg_resumes_total{worker_lost}"] == 1

        reply = router.http.post("/v1/completions", json=BODY | {"prompt": prompt + tokens + [7]}).json()
        (turn,) = reply["choices"]
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 96  # which is past any window
        assert_matches(source, [*prompt, *tokens, 7], turn["token_ids"], turn["logprobs"]["token_logprobs"])

        bodies = [BODY | {"prompt": random_prompt(3, seed), "max_tokens": 80} for seed in range(12)]
        with ThreadPoolExecutor(len(bodies)) as threads:
            replies = list(threads.map(lambda body: router.http.post("/v1/completions", json=body).json(), bodies))
        assert router.metrics("decode")["disagg_preemptions_total"] > 0
    for body, (choice,) in zip(bodies, (reply["choices"] for reply in replies), strict=True):
        assert_matches(source, body["prompt"], choice["token_ids"], choice["logprobs"]["token_logprobs"])
