import pytest

from disagg import LLM, SamplingParams
from tests.support.checkpoints import FAMILIES, LONG_TAIL, VARIANTS, assert_greedy_matches, random_prompt
from tests.support.devices import ON_GPU, triton_kernels
from tests.support.graphs import replay_graphs

INTERPRETED_SLOWLY = "qwen3_5-other", "gpt_oss", "gemma2", "gemma3", "gemma4-dense", "gemma4", "gemma4-shared-kv"
INTERPRETED_SLOWLY += "deepseek_v32", "glm_moe_dsa", "qwen4", "qwen4_moe", "kimi_linear"


def start(source):
    return LLM(source, dtype="float32", num_kv_blocks=128, max_num_seqs=4, max_num_batched_tokens=48)


def check(llm, source, lengths, max_tokens):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True)
    for result in llm.generate([random_prompt(length) for length in lengths], params, use_tqdm=False):
        output = result.outputs[0]
        logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
        assert_greedy_matches(source, result.prompt_token_ids, output.token_ids, logprobs)


@pytest.mark.parametrize("name", FAMILIES | VARIANTS | LONG_TAIL)
def test_greedy_tokens_and_logprobs_match_transformers(checkpoints, name):
    check(start(checkpoints(name)), checkpoints(name), lengths=(1, 16, 37, 100), max_tokens=20)


@pytest.mark.skipif(ON_GPU, reason="here the first test runs the Triton kernels and the graphs")
@pytest.mark.parametrize(
    "name",
    [
        "qwen3-windowed",
        "gpt2",
        "deepseek_v3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in INTERPRETED_SLOWLY),
    ],
)
def test_a_model_matches_transformers_through_the_triton_kernels_and_padded_steps(checkpoints, name, monkeypatch):
    kernels = triton_kernels()
    monkeypatch.setattr("disagg.engine.startup.build.kernels_for", lambda device, kv_format: kernels)
    monkeypatch.setattr("disagg.engine.startup.build.warm_up", lambda runner: None)
    llm = start(checkpoints(name))
    replay_graphs(llm._engine, monkeypatch)
    check(llm, checkpoints(name), lengths=(3, 5, 50), max_tokens=4)
    assert llm._engine.runner.forward.steps["graph"] >= 3


def test_windowed_groups_share_one_plan_of_the_triton_kernels(checkpoints, monkeypatch):
    kernels = triton_kernels()
    monkeypatch.setattr("disagg.engine.startup.build.kernels_for", lambda device, kv_format: kernels)
    monkeypatch.setattr("disagg.engine.startup.build.warm_up", lambda runner: None)
    planners = (llm := start(checkpoints("gemma3")))._engine.runner.forward._planners
    assert (len(planners), len(set(planners))) == (6, 2)
    check(llm, checkpoints("gemma3"), lengths=(2, 30), max_tokens=2)
