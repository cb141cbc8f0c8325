"""Which states and windows a conversation leaves behind, over the engine of `support/world.py`."""

import pytest
from msgspec.structs import replace

from disagg.engine.sequence import Sequence
from disagg.kvcache.hashing import STATE_SUFFIX, is_state
from disagg.protocol.sampling import SamplingParams
from tests.support import world
from tests.support.workers import CARD
from tests.support.world import MODELS, FakeEngine, expected_output


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr("disagg.kvcache.groups.recurrent.LEAST_GAP", 4)
    monkeypatch.setattr("disagg.kvcache.groups.recurrent.MILESTONE_TOKENS", 60)
    monkeypatch.setattr(world, "STATES", 12)


def hit(engine, prompt, *checkpoints, max_tokens=7):
    job = replace(CARD, max_model_len=999).job(prompt, SamplingParams(max_tokens=max_tokens))
    engine.scheduler.submit(sequence := Sequence("", replace(job, checkpoints=checkpoints)))
    while not engine.scheduler.idle:
        engine.launch(lambda step: None)
        engine.compute_layer()
    assert sequence.tokens[len(prompt) :] == expected_output(job, engine.layout)
    return sequence.kv.num_hit_tokens


def test_a_busy_conversations_old_states_go_before_a_quiet_ones_and_before_its_milestones():
    engine, system = FakeEngine(200, MODELS["hybrid"]), [1] * 8
    quiet, busy = system + [2] * 8, system + [3] * 100
    assert hit(engine, [*quiet, 4, 4], 8, 16) == 0
    # These turns save 24 states. The end of each prompt, and its reply, are rewritten by the next.
    assert [hit(engine, [*busy[:end], 4, 4], 8, end) for end in range(16, 108, 8)] == [*range(8, 100, 8)]
    edits = [[*busy[:end], 5, 5] for end in (103, 63, 11)]
    assert [hit(engine, prompt, max_tokens=1) for prompt in ([*quiet, 5], *edits)] == [16, 96, 60, 8]


@pytest.mark.parametrize(("max_tokens", "positions"), [(1, [8, 16]), (7, [8, 16, 20])])
def test_the_store_is_given_each_state_once(max_tokens, positions):
    engine, prompt = FakeEngine(200, MODELS["hybrid"]), [1] * 8 + [2] * 8 + [4, 4]
    cache = engine.scheduler.cache
    assert [hit(engine, prompt, 8, 16, max_tokens=tokens) for tokens in (max_tokens, 1)] == [0, 16]
    blocks = [key for key in cache.computed_keys if not is_state(key)]
    expected = [blocks[position // cache.block_size - 1] + STATE_SUFFIX for position in positions]
    assert list(filter(is_state, cache.computed_keys)) == expected


def test_the_windows_that_a_long_prompt_passed_through_go_before_an_older_conversation():
    engine, old = FakeEngine(40, MODELS["windowed"]), [1] * 22
    for prompt in (old, [2] * 60, [3] * 60, [4] * 60):
        assert hit(engine, prompt, 12) == 0
    assert [hit(engine, prompt, max_tokens=1) for prompt in (old, [*old[:12], 5])] == [20, 12]
