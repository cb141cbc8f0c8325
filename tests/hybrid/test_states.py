"""Whatever happens to a hybrid's state, its replies are transformers'."""

import pytest

from disagg import LLM, SamplingParams
from disagg.config.errors import DisaggError
from disagg.engine.sequence import Sequence
from tests.support.checkpoints import assert_greedy_matches, random_prompt, reference_logprobs, reference_model


def start(source, **settings):
    settings = {"num_kv_blocks": 128, "max_num_seqs": 4, "max_num_batched_tokens": 100, "max_model_len": 600} | settings
    return LLM(source, dtype="float32", **settings)


def assert_at_rest(llm):
    assert llm._engine.scheduler.cache.pool.num_held == llm._engine.scheduler.cache.pools[1].num_held == 0


def check(llm, source, prompts, max_tokens=6):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True)
    for result in (results := llm.generate(prompts, params, use_tqdm=False)):
        output = result.outputs[0]
        logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
        assert_greedy_matches(source, result.prompt_token_ids, output.token_ids, logprobs)
    assert_at_rest(llm)
    return results


@pytest.fixture
def source(drafters):
    return drafters("mtp-hybrid")[0]


def test_this_model_would_show_a_state_that_was_lost(source):
    """Even with its attention silenced, a prompt's start moves the scores 150 tokens later."""
    tail, model = random_prompt(150), reference_model(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.model.layers[3].self_attn.o_proj, "forward", lambda x: 0 * x[..., :64])
        first, second = (reference_logprobs(source, random_prompt(30, seed) + tail, [0]) for seed in (1, 2))
    assert (first - second).abs().max() > 0.01


@pytest.mark.parametrize("overlap", [False, True])
def test_a_hit_is_taken_where_a_state_was_saved_and_nowhere_else(source, overlap):
    llm, shared = start(source), random_prompt(150)
    llm._engine.executor.overlap = overlap

    def hit(prompt, **more):
        (result,) = check(llm, source, [prompt], **more)
        return result.num_cached_tokens, prompt + result.outputs[0].token_ids

    prompts = [shared + random_prompt(170, seed) for seed in range(3)]
    # The second finds blocks with no state, and saves one where they end.
    assert [hit(prompt)[0] for prompt in [*prompts, prompts[0]]] == [0, 0, 144, 304]
    _, turn = hit(prompts[1], max_tokens=150)
    assert hit([*turn, 1, 2])[0] == 448 and hit(turn[:440])[0] == 304  # of a reply's states, only the latest stays


def test_more_requests_than_slots_join_a_running_batch_and_are_preempted(source):
    llm, shared = start(source, num_kv_blocks=30, max_num_seqs=3, max_model_len=400), random_prompt(130)
    llm._engine.executor.overlap = True
    prompts = [shared * (index % 2) + random_prompt(length) for index, length in enumerate((1, 9, 100, 2, 40, 60, 140))]
    check(llm, source, prompts, max_tokens=120)
    assert llm._engine.scheduler.preemptions and llm._engine.scheduler.prompt_tokens["cached"]


@pytest.mark.parametrize("drafting", [False, True])
@pytest.mark.parametrize("steps", [1, 3, 7])
def test_a_step_that_failed_may_have_changed_any_state(drafters, source, steps, drafting):
    llm = start(source, speculative_config=drafters("mtp-hybrid")[1] if drafting else None)
    engine, params = llm._engine, SamplingParams(temperature=3.0, seed=1, max_tokens=30, ignore_eos=True)
    prompts, engine.executor.overlap = [random_prompt(20), random_prompt(190)], True
    for sequence in (sequences := [Sequence("", llm._card.job(prompt, params)) for prompt in prompts]):
        engine.scheduler.submit(sequence)
    for _ in range(steps):
        engine.step()
    if step := engine.scheduler.schedule():
        engine.runner.launch(step)
    engine.executor.abandon()
    assert not engine.scheduler.fail()
    while not engine.scheduler.idle:
        engine.step()
    expected = [result.outputs[0].token_ids for result in start(source).generate(prompts, params, use_tqdm=False)]
    assert [sequence.tokens[-30:] for sequence in sequences] == expected
    assert check(llm, source, prompts[1:])[0].num_cached_tokens


def test_states_that_are_saved_among_drafts_hold_accepted_tokens_only(drafters, source):
    llm = start(source, speculative_config=drafters("mtp-hybrid")[1], block_size=4, num_kv_blocks=256, max_num_seqs=8)
    params = [SamplingParams(temperature=5.0, seed=seed, max_tokens=40, ignore_eos=True) for seed in range(3)]
    results = llm.generate([random_prompt(110, seed) for seed in range(3)], params, use_tqdm=False)
    assert min(llm._engine.scheduler.draft_length.drafts[result] for result in ("accepted", "rejected")) > 10
    turns = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    assert all(result.num_cached_tokens >= 128 for result in check(llm, source, turns))


def test_a_hybrid_works_with_kvarn4_drafts_and_hits_together(drafters, source):
    params, prompt = SamplingParams(temperature=3.0, seed=1, max_tokens=20, ignore_eos=True), random_prompt(376)
    (plain,) = start(source, kv_cache_dtype="kvarn4").generate([prompt], params, use_tqdm=False)
    llm = start(source, kv_cache_dtype="kvarn4", speculative_config=drafters("mtp-hybrid")[1])
    results = [llm.generate([prompt], params, use_tqdm=False)[0] for _ in range(2)]
    assert [result.num_cached_tokens for result in results] == [0, 128]
    assert all(result.outputs[0].token_ids == plain.outputs[0].token_ids for result in results)
    assert_at_rest(llm)


def test_when_memory_is_short_slots_bound_the_batch(source, monkeypatch):
    monkeypatch.setattr("disagg.engine.startup.meters.CpuMeter.default_pool_limit", 80_000)
    llm = start(source, device="cpu")
    assert (llm._engine.scheduler.cache.pools[1].num_blocks, llm._engine.scheduler.max_num_seqs) == (2, 1)
    assert [result.num_cached_tokens for result in check(llm, source, [random_prompt(150)] * 3)] == [0, 144, 144]


def test_a_hybrid_cannot_draft_for_another_model(drafters, source):
    with pytest.raises(DisaggError, match="a hybrid model cannot be a drafter"):
        start(drafters("ngram")[0], speculative_config={"model": source})
