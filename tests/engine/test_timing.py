"""The step-time model: fitting it, and sizing chunks by it."""

import random

import pytest

from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Sequence
from disagg.engine.step import ChunkResult, StepResult, work_of
from disagg.engine.timing import StepFit, fit
from disagg.kvcache.layout import CacheLayout
from disagg.kvcache.manager import KVCacheManager
from disagg.protocol.sampling import Job, Sample, SamplingParams
from disagg.protocol.step_time import StepTime, StepWork
from disagg.worker.gauges import prompts_in_hand
from tests.support.workers import LAYOUT

TRUE = StepTime(base_s=6e-3, early_token_s=5e-6, token_s=22e-6, context_s=4e-8, pair_s=1e-9, knee_tokens=192)
DECODES = [StepWork(streams, streams * context) for streams in (1, 32, 128, 256) for context in (64, 2048)]
PROMPTS = [StepWork().with_chunk(start, count) for start in (0, 16384) for count in (512, 2048, 8192)]


def timed(works, noise=0.0, factor=1.0):
    rng = random.Random(0)
    return [(work, TRUE.seconds(*work) * factor * rng.gauss(1, noise)) for work in works]


def error(model, factor=1.0):
    return max(abs(model.seconds(*work) / seconds - 1) for work, seconds in timed(DECODES + PROMPTS, 0, factor))


def play(online, timings, now=0.0):
    for work, seconds in timings:
        online.observe(work, seconds, now := now + seconds)
        online.model(now)
    return now


def test_a_fit_finds_the_terms_and_none_is_negative():
    assert error(fit(timed(DECODES + PROMPTS))) < 1e-9
    assert error(fit(timed(DECODES + PROMPTS, noise=0.03))) < 0.05
    backwards = fit([(StepWork(1, 10), 2.0), (StepWork(1, 1000), 1.0), (StepWork(64, 64, 2080), 3.0)])
    assert backwards.context_s == 0 and backwards.seconds(1) > 0


@pytest.mark.parametrize("experts", [64, 128, 256])
def test_a_fit_follows_a_step_whose_tokens_come_to_share_their_experts(experts):
    def seconds(tokens):
        return 1.2e-3 + 0.012 * (1 - (1 - 8 / experts) ** tokens) + 6e-6 * tokens

    model = fit([(StepWork(tokens), seconds(tokens)) for tokens in (1, 3, 8, 16, 32, 64, 128, 256, 512, 2048, 4096)])
    predicted = [model.seconds(tokens) for tokens in range(1, 8193)]
    assert predicted == sorted(predicted)
    assert all(abs(each / seconds(tokens) - 1) < 0.1 for tokens, each in enumerate(predicted, 1))


def test_serving_corrects_a_poor_warm_up():
    online = StepFit(timed(DECODES, factor=1.5) + timed(PROMPTS, factor=0.7))
    now = play(online, timed((DECODES + PROMPTS) * 100, noise=0.05))
    assert error(online.first) > 0.3 and error(online.model(now)) < 0.05


def test_a_slowdown_in_decoding_carries_over_to_prompts_and_is_forgiven_when_idle():
    online = StepFit(timed(DECODES + PROMPTS))
    now = play(online, timed(DECODES[:1] * 1000, factor=3))
    assert error(online.model(now), factor=3) < 0.25
    assert error(online.model(now + 31)) < 1e-9


def test_one_stall_is_soon_forgotten():
    online = StepFit(timed(DECODES + PROMPTS))
    now = play(online, [(DECODES[0], 8.0)])
    assert error(online.model(now)) < 1
    assert error(online.model(play(online, timed(DECODES * 100), now))) < 0.05


def scheduler_with(streams, prompts, target_s):
    scheduler = Scheduler(
        KVCacheManager(CacheLayout.of(LAYOUT), 2**14), max_num_seqs=99, token_budget=8192, step_time=lambda: TRUE
    )
    sequences = [
        Sequence(
            "",
            Job(prompt=[index] * length, params=SamplingParams(max_tokens=1000 if index < streams else 1)),
            itl_target_s=target_s,
        )
        for index, length in enumerate([2000] * streams + prompts)
    ]
    for stream in sequences[:streams]:
        assert scheduler.reserve(stream)
        scheduler.commit(stream, Sample(0))
    for prompt in sequences[streams:]:
        scheduler.submit(prompt)
    return scheduler


def steps_of_prompt(scheduler):
    works = []
    while prompts_in_hand(scheduler):
        works.append(work_of(step := scheduler.schedule()))
        scheduler.complete(StepResult(tuple(ChunkResult((Sample(0),) * chunk.samples) for chunk in step)))
    return works


@pytest.mark.parametrize("prompts", [[20_000], [300] * 30])
def test_chunks_beside_streams_fill_the_target(prompts):
    seconds = [TRUE.seconds(*work) for work in steps_of_prompt(scheduler_with(40, prompts, 0.025))]
    assert max(seconds) <= 0.025 and min(seconds[:-1]) > 0.023


def test_a_prompt_is_not_starved_by_a_target_that_cannot_be_met():
    assert [work.tokens - 40 for work in steps_of_prompt(scheduler_with(40, [100, 200], 0.001))] == [128, 128, 44]


def test_alone_a_prompt_takes_the_budget_but_does_not_hold_up_a_short_one():
    assert steps_of_prompt(scheduler_with(0, [10_000], 0.025))[0].tokens == 8192
    assert TRUE.seconds(*steps_of_prompt(scheduler_with(0, [100, 10_000], 0.025))[0]) < 0.05


@pytest.mark.parametrize(("streams", "target_s"), [(0, 0.025), (40, 0.025), (40, 0.1), (40, 0.001), (40, 0)])
def test_the_predicted_time_of_a_prompt_is_what_the_scheduler_takes(streams, target_s):
    taken = sum(TRUE.seconds(*work) for work in steps_of_prompt(scheduler_with(streams, [12_000], target_s)))
    assert TRUE.prompt_seconds(0, 12_000, 8192, streams, streams * 2000, target_s) == pytest.approx(taken, rel=0.05)


def test_a_warm_up_on_a_busy_machine_is_corrected_by_a_few_dozen_steps():
    online = StepFit(timed(DECODES + PROMPTS, factor=100))
    assert online.model(play(online, timed(DECODES * 10), 0.0)).seconds(1) < 5 * TRUE.seconds(1)
