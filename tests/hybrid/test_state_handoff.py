"""Real workers. The state crosses with the blocks."""

import json
import signal

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.cluster import SMALL, wait_for
from tests.support.faulty import POISON
from tests.support.fleet import Undisturbed, start_fleet
from tests.support.workers_live import ids, start_workers

WARM = {"temperature": 3.0, "seed": 1, "max_tokens": 12, "logit_bias": {POISON: -100}}


@pytest.mark.parametrize(
    ("degrees", "transport"), [((1, 2), "tcp"), pytest.param((2, 1), "shm", marks=pytest.mark.slow)], ids=str
)
def test_between_two_degrees_with_mtp_and_hits_on_either_side(drafters, degrees, transport):
    source, config = drafters("mtp-hybrid")
    roles = {
        role: (role, source, "--tensor-parallel-size", n)
        for role, n in zip(("prefill", "decode"), degrees, strict=True)
    }
    flags = "--device", "cpu", "--speculative-config", json.dumps(config), "--kv-transport", transport, *SMALL
    with start_workers(roles, *flags, env={"OMP_NUM_THREADS": "1"}) as started:
        prefill, decode, plain = started["prefill"], started["decode"], Undisturbed(source)
        for prompt, peer, cached in [
            (random_prompt(1), prefill.peer, 0),
            (random_prompt(32), prefill.peer, 0),
            (long := random_prompt(200), prefill.peer, 0),
            (long, prefill.peer, 176),
            (local := random_prompt(170), None, 0),
            (local + long, prefill.peer, 144),
        ]:
            tokens = decode.generate(prompt, peer, "same", **WARM)
            assert ids(tokens) == plain(prompt, **WARM)
            assert (bool(tokens[0].origin.prefill_worker), tokens[0].origin.cached_tokens) == (bool(peer), cached)
        metrics = decode.metrics()
    assert metrics["disagg_prompt_tokens_total{computed}"] == 170
    assert metrics["disagg_draft_tokens_total{accepted}"] > 0 < metrics["disagg_draft_tokens_total{rejected}"]


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["pool", "peer"])
def test_a_stream_outlives_its_decode_worker_and_goes_back_to_the_saved_state(drafters, tmp_path, tier):
    """A fetch of so little is as quick as staying, so one prefill worker is made to look busy."""
    source, prompt, params = drafters("mtp-hybrid")[0], random_prompt(300), WARM | {"max_tokens": 200}
    with start_fleet(source, tmp_path, ["prefill0", "prefill1", "decode0", "decode1"], *SMALL) as fleet:
        fleet.restore(router := fleet.router("--remote-prefill", "always"))
        for name in ("decode0", "decode1"):
            fleet.order(name, "sluggish")
        with router.stream(prompt, **params) as (response, stream):
            first = fleet.named(response.headers["x-disagg-prefill"])
            (other,) = {"prefill0", "prefill1"} - {first}
            free, busy = (first, other) if tier == "pool" else (other, first)
            fleet.order(free, "alike")
            fleet.order(busy, "moan")
            tokens = [next(stream) for _ in range(20)]
            fleet.signal(fleet.named(response.headers["x-disagg-decode"]), signal.SIGKILL)
            for name in ("decode0", "decode1"):
                fleet.order(name, "")
            tokens += stream
        assert tokens == Undisturbed(source)(prompt, **params)
        wait_for(lambda: not fleet.workers[free].metrics()["disagg_kv_blocks{leased}"])
        metrics = fleet.workers[free].metrics()
        assert metrics["disagg_prompt_tokens_total{cached}"] == 288
        assert metrics[f"disagg_cached_prompt_tokens_total{{{tier}}}"] == 288
