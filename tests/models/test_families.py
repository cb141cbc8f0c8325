import pytest

from disagg import LLM, SamplingParams
from disagg.engine.graphs import Graphs
from tests.support.checkpoints import FAMILIES, VARIANTS, assert_greedy_matches, random_prompt
from tests.support.devices import ON_GPU, triton_kernels


def start(source):
    return LLM(source, dtype="float32", num_kv_blocks=128, max_num_seqs=4, max_num_batched_tokens=48)


def check(llm, source, lengths, max_tokens):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True)
    for result in llm.generate([random_prompt(length) for length in lengths], params, use_tqdm=False):
        output = result.outputs[0]
        logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
        assert_greedy_matches(source, result.prompt_token_ids, output.token_ids, logprobs)


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_greedy_tokens_and_logprobs_match_transformers(checkpoints, name):
    check(start(checkpoints(name)), checkpoints(name), lengths=(1, 16, 37, 100), max_tokens=20)


class ReplayedGraphs(Graphs):
    """Stands in for CUDA's: what was captured is run again, so it sees only what is in the fixed buffers."""

    def __init__(self, stream, output):
        self._captured, self._sizes = {}, {False: [], True: []}

    def capture(self, size, with_prompts, forward, rehearse):
        self._captured[size, with_prompts] = forward
        self._sizes[with_prompts].insert(0, size)

    def replay(self, size, with_prompts):
        return self._captured[size, with_prompts]()


@pytest.mark.skipif(ON_GPU, reason="here the first test runs the Triton kernels and the graphs")
@pytest.mark.parametrize("name", ["qwen3-windowed", "gpt2", "deepseek_v3"])
def test_a_model_matches_transformers_through_the_triton_kernels_and_padded_steps(checkpoints, name, monkeypatch):
    kernels = triton_kernels()
    monkeypatch.setattr("disagg.engine.startup.kernels_for", lambda device, kv_format: kernels)
    monkeypatch.setattr("disagg.engine.startup.rehearse", lambda runner: None)
    monkeypatch.setattr("disagg.engine.forward.Graphs", ReplayedGraphs)
    llm = start(checkpoints(name))
    forward, llm._engine.overlap = llm._engine.runner.forward, True
    forward._capture_stream = "a stream"
    forward.capture(rehearse=False)
    check(llm, checkpoints(name), lengths=(3, 5, 50), max_tokens=4)
    assert forward.steps["graph"] >= 3
