"""Placement among real workers, some of which are slow or do not tell the truth."""

import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import wait_for
from tests.support.faulty import POISON
from tests.support.fleet import start_fleet

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")

DECODERS = ["decode0", "decode1", "decode2"]
rng = random.Random(0)


@pytest.fixture(scope="module")
def fleet(checkpoints, tmp_path_factory):
    flags = "--num-kv-blocks", 512, "--max-num-batched-tokens", 128
    with start_fleet(checkpoints("llama"), tmp_path_factory.mktemp("orders"), ["prefill0", *DECODERS], *flags) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def first_router(fleet):
    return fleet.router("--ttft-target", 2, "--itl-target", 0.1)


@pytest.fixture
def router(fleet, first_router):
    fleet.restore(first_router)
    time.sleep(0.3)  # for a scrape
    yield first_router
    for name in fleet.workers:
        fleet.order(name, "")
    first_router.assert_at_rest()


@pytest.fixture
def equal_speeds(fleet, router):
    """These workers share the machine's cores, so the step times that they measure can differ several times over."""
    for name in fleet.workers:
        fleet.order(name, "alike")
    time.sleep(0.3)


def new_tokens(count):
    return rng.choices(range(256), k=count)


def ask(fleet, router, prompt, max_tokens=4):
    """A reply may become a prompt, so it must not hold the token on which these workers fail."""
    response = router.post(prompt, max_tokens=max_tokens, logit_bias={POISON: -100}).raise_for_status()
    return fleet.named(response.headers["x-disagg-decode"]), response.json()["choices"][0]["token_ids"]


def burst(fleet, router, count, max_tokens):
    prompts = [new_tokens(20) for _ in range(count)]
    with ThreadPoolExecutor(count) as threads:
        return Counter(threads.map(lambda prompt: ask(fleet, router, prompt, max_tokens)[0], prompts))


def test_a_burst_spreads(fleet, router, equal_speeds):
    shares = burst(fleet, router, 24, 200)
    assert len(shares) == 3 and max(shares.values()) <= 12


def test_later_turns_return_to_their_worker_even_through_a_new_router(fleet, router, equal_speeds):
    def turn(router, history):
        worker, reply = ask(fleet, router, history, 24)
        history += reply + new_tokens(12)
        return worker

    histories = [new_tokens(40) for _ in range(12)]
    with ThreadPoolExecutor(12) as threads:
        homes = list(threads.map(lambda history: turn(router, history), histories))
        rounds = [list(threads.map(lambda history: turn(router, history), histories)) for _ in range(2)]
    fleet.restore(other := fleet.router("--ttft-target", 2, "--itl-target", 0.1))
    rounds.append([turn(other, history) for history in histories])
    returns = [
        a == b
        for before, after in zip([homes, *rounds], rounds, strict=False)
        for a, b in zip(before, after, strict=True)
    ]
    assert len(set(homes)) > 1 and sum(returns) >= 0.9 * len(returns)
    assert other.metrics()["disagg_placements_total{local}{prefix_held}"] > 0


@pytest.mark.parametrize("name", DECODERS[:2])
def test_false_metrics_move_the_traffic(fleet, router, name):
    for lie, expected in (("boast", 6), ("moan", 0)):
        fleet.order(name, lie)
        time.sleep(0.5)
        assert [ask(fleet, router, new_tokens(20))[0] for _ in range(6)].count(name) == expected
    assert name not in burst(fleet, router, 12, 20)


def test_a_burst_spreads_while_every_scrape_fails(fleet, router, equal_speeds):
    for name in DECODERS:
        fleet.order(name, "babble")
    for _ in range(2):
        shares = burst(fleet, router, 24, 200)
        assert len(shares) == 3 and max(shares.values()) <= 12


def test_decisions_and_wishes_are_published(fleet, router):
    before = router.metrics()
    burst(fleet, router, 6, 4)
    after = router.metrics()
    for name in ("disagg_placements_total", "disagg_first_token_prediction_ratio_count"):
        assert sum(value - before.get(key, 0) for key, value in after.items() if key.startswith(name)) == 6
    assert after["disagg_inter_token_seconds_bucket{+Inf}"] - before["disagg_inter_token_seconds_count"] == 18
    assert (after["disagg_target_seconds{ttft}"], after["disagg_target_seconds{itl}"]) == (2, 0.1)
    assert after["disagg_desired_replicas{prefill}"] >= 1 <= after["disagg_desired_replicas{decode}"]
    assert fleet.workers["prefill0"].metrics()["disagg_kv_transfer_bytes_per_second"] > 0


def test_a_slowed_worker_loses_its_share(fleet, router):
    slowed, _ = burst(fleet, router, 12, 60).most_common(1)[0]
    # It finds out only from steps of its own, so the others look busy until it has had a request.
    for name in fleet.workers:
        fleet.order(name, "sluggish" if name == slowed else "moan")
    time.sleep(0.3)
    wait_for(lambda: slowed in burst(fleet, router, 1, 30))
    for name in fleet.workers.keys() - {slowed}:
        fleet.order(name, "")
    wait_for(lambda: fleet.workers[slowed].metrics()["disagg_step_model_seconds{base}"] > 0.05, timeout=2)
    time.sleep(0.3)
    assert slowed not in burst(fleet, router, 12, 60)
