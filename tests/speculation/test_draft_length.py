"""The draft length controller, against a made-up device whose times are known."""

import random

import pytest

from disagg.engine.speculation.draft_length import DraftLengthController
from disagg.protocol.step_time import StepTime

# Bound by memory up to 128 tokens, as an 8B model is on an H100.
DEVICE = StepTime(6e-3, 2e-6, 4e-5, 4e-8, 0, 128)


def speed(controller, streams, acceptance, draft_s=1e-4, steps=2000):
    """Tokens a second, as a multiple of plain decoding's."""
    rng, tokens, total_s, context = random.Random(0), 0, 0.0, 1000 * streams
    for _ in range(steps):
        width = controller.choose(streams, context)
        held = [next((i for i in range(width) if rng.random() >= acceptance), width) for _ in range(streams)]
        seconds = DEVICE.seconds(streams * (width + 1), context) + (width and 5e-4 + width * draft_s)
        controller.on_timed(width, streams, context, seconds * rng.uniform(0.95, 1.05))
        if width:
            controller.on_verified([(width, width, count) for count in held])
        tokens, total_s = tokens + streams + sum(held), total_s + seconds
    return tokens / total_s / (streams / DEVICE.seconds(streams, context))


def started(most=4, adaptive=True):
    controller = DraftLengthController(most, 256, adaptive)
    controller.start(DEVICE)
    return controller


@pytest.mark.parametrize("draft_s", [1e-4, 2e-3])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("streams", [1, 16, 64, 200])
def test_the_controller_comes_near_the_best_fixed_number_of_drafts_and_knows_its_gain(streams, acceptance, draft_s):
    best = max(speed(started(most, adaptive=False), streams, acceptance, draft_s, 500) for most in range(5))
    found = speed(controller := started(), streams, acceptance, draft_s)
    assert found > 0.97 and found > 0.9 * best
    assert controller.speedup == pytest.approx(found, rel=0.25)


@pytest.mark.parametrize("streams", [1, 64])
@pytest.mark.parametrize(("slow_steps", "slowness"), [(1, 50), (300, 3)], ids=["a stall", "a busy card"])
def test_slow_plain_steps_do_not_make_wrong_drafts_look_free(streams, slow_steps, slowness):
    controller = started()
    for _ in range(slow_steps):
        controller.on_timed(0, streams, 1000 * streams, slowness * DEVICE.seconds(streams, 1000 * streams))
    assert speed(controller, streams, 0, steps=400) > 0.97


def test_drafting_stops_when_drafts_fail_and_starts_again_when_they_are_accepted():
    controller = started()
    before, during, after = (speed(controller, 8, acceptance) for acceptance in (0.9, 0, 0.9))
    assert before > 3 and during > 0.97 and after > 0.9 * before
