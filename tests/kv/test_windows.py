"""Sliding windows that free their blocks, in the offline engine."""

import pytest
import torch
from msgspec.structs import replace

from disagg import LLM, SamplingParams
from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.layout import CacheLayout
from tests.support.checkpoints import assert_greedy_matches, random_prompt
from tests.support.workers import LAYOUT

MODELS = ["mistral", "qwen2", "ministral-uneven"]


def start(source, **settings):
    defaults = {"num_kv_blocks": 100, "block_size": 4, "max_num_batched_tokens": 50, "max_model_len": 400}
    llm = LLM(source, dtype="float32", **defaults | settings)
    llm._engine.executor.overlap = True
    return llm


def check(llm, source, prompts, max_tokens=30):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True)
    for result in (results := llm.generate(prompts, params, use_tqdm=False)):
        output = result.outputs[0]
        logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
        assert_greedy_matches(source, result.prompt_token_ids, output.token_ids, logprobs)
    assert llm._engine.scheduler.cache.pool.num_held == 0
    return results


@pytest.mark.parametrize(
    ("full", "windowed", "sizes"),
    [
        (0, 32, [32]),
        (12, 12, [12, 12]),
        (9, 27, [9] * 4),
        (10, 52, [6, 4] + [6] * 8 + [4]),
        (37, 27, [14, 14, 9, 14, 13]),
    ],
)
def test_layers_are_divided_into_groups_of_one_size_with_little_padding(full, windowed, sizes):
    windows = [512] * windowed + [0] * full
    layout = CacheLayout.of(replace(LAYOUT, layers=len(windows)), windows=windows)
    assert [len(group.layers) for group in layout.groups] == sizes and len(layout.storages) == 1
    assert sorted(layer for group in layout.groups for layer in group.layers) == list(range(len(windows)))
    assert all(windows[layer] == group.window for group in layout.groups for layer in group.layers)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("drafting", [None, {"method": "ngram", "adaptive": False}], ids=["plain", "ngram"])
def test_no_block_is_read_after_it_has_been_freed(checkpoints, name, drafting, monkeypatch):
    llm = start(source := checkpoints(name), enable_prefix_caching=False, speculative_config=drafting)
    give_back, freed = BlockPool.give_back, []

    def spoil(pool, blocks):
        give_back(pool, blocks)
        llm._engine.runner.storages[0].tensor[list(blocks)] = torch.nan
        freed.extend(blocks if llm._engine.scheduler.running else [])

    monkeypatch.setattr(BlockPool, "give_back", spoil)
    check(llm, source, [random_prompt(13) * 15])
    assert len(freed) >= (195 + 30 - 24) // 4 - 1


@pytest.mark.parametrize("name", MODELS)
def test_a_hit_needs_only_the_window_before_it(checkpoints, name):
    llm, prompt = start(source := checkpoints(name)), random_prompt(150)
    (first,) = check(llm, source, [prompt])
    turn, fork = prompt + first.outputs[0].token_ids + random_prompt(9), prompt[:70] + random_prompt(20)
    assert [result.num_cached_tokens for result in check(llm, source, [turn, fork, prompt])] == [176, 68, 148]


def test_a_prefix_whose_start_was_evicted_is_still_hit_at_its_end(checkpoints):
    llm, prompt = start(source := checkpoints("mistral")), random_prompt(300)
    check(llm, source, [prompt], max_tokens=2)
    check(llm, source, [random_prompt(200)], max_tokens=2)
    assert [check(llm, source, [prompt[:end]], max_tokens=2)[0].num_cached_tokens for end in (300, 60)] == [296, 0]


@pytest.mark.parametrize("name", MODELS)
def test_preemption_changes_no_reply(checkpoints, name):
    llm = start(source := checkpoints(name), num_kv_blocks=24, max_model_len=96)
    check(llm, source, [random_prompt(length) for length in range(3, 11)], max_tokens=80)
    assert llm._engine.scheduler.preemptions > 0


def test_long_prompts_run_together_in_a_pool_that_holds_one_of_them_whole(checkpoints):
    llm, most_running = start(source := checkpoints("mistral")), 0
    scheduler, schedule = llm._engine.scheduler, llm._engine.scheduler.schedule

    def counting_schedule():
        nonlocal most_running
        most_running = max(most_running, len(scheduler.running))
        return schedule()

    scheduler.schedule = counting_schedule
    check(llm, source, [random_prompt(300, seed) for seed in range(6)], max_tokens=60)
    assert (most_running, scheduler.preemptions) == (6, 0)


def test_a_windowed_model_with_a_drafter_keeps_its_blocks_and_its_replies(checkpoints):
    drafting = {"model": checkpoints("mistral", 1), "adaptive": False}
    llm, prompt = start(source := checkpoints("qwen2"), speculative_config=drafting), random_prompt(90)
    assert [check(llm, source, [prompt])[0].num_cached_tokens for _ in range(2)] == [0, 88]
    assert [group.window for group in llm._engine.runner.layout.groups] == [0, 0]
