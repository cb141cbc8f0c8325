"""However a request is chunked, cached, batched or preempted, it gives what a cold, unchunked run does."""

import functools

import pytest

from disagg import LLM, SamplingParams
from tests.support.checkpoints import assert_greedy_matches, random_prompt

GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)
SEEDED = SamplingParams(
    temperature=0.9, top_p=0.9, seed=3, max_tokens=40, logprobs=0, ignore_eos=True,
    frequency_penalty=0.6, presence_penalty=0.3, repetition_penalty=1.3,
)  # fmt: skip


@pytest.fixture(scope="module", params=["llama", "mistral", "deepseek_v3"])
def source(request, checkpoints):
    return checkpoints(request.param)


def start(source, overlap=None, **settings):
    llm = LLM(source, dtype="float32", **{"num_kv_blocks": 400, "max_num_seqs": 8} | settings)
    if overlap is not None:
        llm._engine.executor.overlap = overlap
    return llm


@functools.cache
def cold_engine(source):
    return start(source, max_num_batched_tokens=1024, enable_prefix_caching=False)


def logprobs(output):
    return [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]


def check(llm, source, prompts, params=GREEDY):
    """Returns each prompt's hit."""
    results = llm.generate(prompts, params, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        cold = cold_engine(source).generate(prompt, params, use_tqdm=False)[0]
        assert cold.num_cached_tokens == 0
        assert result.outputs[0].token_ids == cold.outputs[0].token_ids
        assert logprobs(result.outputs[0]) == pytest.approx(logprobs(cold.outputs[0]), abs=5e-4)
    assert llm._engine.scheduler.cache.pool.num_held == 0
    return [result.num_cached_tokens for result in results]


def test_the_cold_run_is_transformers(source):
    prompt = random_prompt(570)
    output = cold_engine(source).generate(prompt, GREEDY, use_tqdm=False)[0].outputs[0]
    assert_greedy_matches(source, prompt, output.token_ids, logprobs(output))


def test_a_570_token_prompt_twice_under_a_512_token_budget(source):
    llm = start(source, max_num_batched_tokens=512)
    assert check(llm, source, [random_prompt(570)]) == [0]
    assert check(llm, source, [random_prompt(570)]) == [560]
    check(llm, source, [random_prompt(570, seed=1)] * 2)


@pytest.mark.parametrize("together", [False, True], ids=["alone", "together"])
def test_a_hit_may_end_anywhere(source, together):
    llm, base = start(source, overlap=together, max_num_batched_tokens=64), random_prompt(208)
    check(llm, source, [base])
    shared = [0, 15, 16, 40, 63, 64, 65, 100, 128, 208]  # before, inside, at the edge of and past the first chunk
    prompts = [[*base[:length], 300 + i, *random_prompt(90, seed=i)] for i, length in enumerate(shared)]
    prompts += [base, base[:192], base[:193], base[:1], base[:16], base[:17]]
    hits = check(llm, source, prompts) if together else [check(llm, source, [prompt])[0] for prompt in prompts]
    assert hits == [length // 16 * 16 for length in shared] + [192, 176, 192, 0, 0, 16]


def test_a_later_turn_finds_the_reply_too(source):
    llm, prompt = start(source, overlap=True), random_prompt(20)
    reply = llm.generate(prompt, SEEDED, use_tqdm=False)[0].outputs[0].token_ids
    assert check(llm, source, [[*prompt, *reply, 5, 6]]) == [48]


@pytest.mark.parametrize("caching", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize("overlap", [False, True], ids=["in step", "overlapped"])
def test_preemption_changes_nothing(source, overlap, caching):
    settings = {"num_kv_blocks": 10, "max_model_len": 160, "max_num_batched_tokens": 24}
    llm = start(source, overlap, enable_prefix_caching=caching, **settings)
    prompts = [random_prompt(length) for length in (1, 16, 30, 9, 120, 17)]
    check(llm, source, prompts, SEEDED)
    scheduler = llm._engine.scheduler
    assert scheduler.preemptions > 0
    assert scheduler.prompt_tokens.total() == sum(map(len, prompts))


@pytest.mark.parametrize("block_size", [1, 5, 64])
def test_any_block_size(source, block_size):
    llm = start(source, block_size=block_size, max_model_len=200, max_num_batched_tokens=32)
    check(llm, source, [random_prompt(70), random_prompt(3)])
    assert check(llm, source, [random_prompt(70)]) == [69 // block_size * block_size]
