"""Through a real router, a conversation that moves between real workers is fetched, and is not computed again."""

import sys
import time

import pytest

from tests.support.checkpoints import random_prompt
from tests.support.faulty import POISON
from tests.support.fleet import Undisturbed, start_fleet

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")

SAFE = {"max_tokens": 6, "logit_bias": {POISON: -100}}


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_conversation_follows_its_turns_to_another_worker_and_its_salt_stays_apart(checkpoints, tmp_path, family):
    model, names = checkpoints(family), ["decode0", "decode1"]
    prompt = [token for token in random_prompt(900) if token != POISON][:808]
    with start_fleet(model, tmp_path, names, "--num-kv-blocks", 256, "--max-num-seqs", 4) as fleet:
        fleet.restore(router := fleet.router("--ttft-target", 2, "--itl-target", 0.1))

        def turn(tokens, salt):
            response = router.post(tokens, cache_salt=salt, **SAFE).raise_for_status()
            worker = fleet.named(response.headers["x-disagg-decode"])
            return worker, response.headers.get("x-disagg-cached"), response.json()["choices"][0]["token_ids"]

        home, cached, _ = turn(prompt, "ours")
        (other,) = set(names) - {home}
        fleet.order(home, "moan")  # it publishes a long backlog
        time.sleep(1)
        moved, stranger = turn([*prompt, 1, 2, 3], "ours"), turn([*prompt, 1, 2, 3], "theirs")
        expected = Undisturbed(model)([*prompt, 1, 2, 3], **SAFE)
        assert (cached, moved, stranger) == (None, (other, "peer=800", expected), (other, None, expected))
        computed = fleet.workers[other].metrics()["disagg_prompt_tokens_total{computed}"]
        assert computed == 11 + 811

        with router.stream(prompt, cache_salt="ours", **SAFE | {"max_tokens": 200}) as (response, stream):
            tokens = [next(stream)]
            assert fleet.named(response.headers["x-disagg-decode"]) == other
            fleet.order(home, ""), fleet.order(other, "sluggish")
            time.sleep(0.5)
            fleet.workers[other].popen.terminate()
            tokens += stream
        assert tokens == Undisturbed(model)(prompt, **SAFE | {"max_tokens": 200})
        assert router.metrics()["disagg_moved_streams_total"] == 1
        assert fleet.workers[home].metrics()["disagg_prompt_tokens_total{computed}"] <= 808 + 16
        assert fleet.workers[other].popen.wait(30) == 0
