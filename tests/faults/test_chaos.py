"""Random faults under load, and a long run's memory. `make chaos` runs them at full size."""

import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.checkpoints import random_prompt
from tests.support.cluster import SMALL, serve, wait_for
from tests.support.faulty import CACHE_PLANTS, POISON
from tests.support.fleet import Undisturbed, start_fleet
from tests.support.roaming import Roaming

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")

NAMES = ["prefill0", "prefill1", "decode0", "decode1"]
POOLS = "--num-kv-blocks", 24, "--max-model-len", -1, "--max-num-batched-tokens", 64, "--kv-transport", "tcp"


def make_requests(rng, count):
    def make(seed):
        prompt = random_prompt(96, rng.randrange(4))[: rng.randrange(96)] + random_prompt(rng.randint(1, 60), seed)
        params = {
            "max_tokens": rng.randint(1, 90),
            "presence_penalty": rng.choice([0, 0.5]),
            "logit_bias": {POISON: -100},
        }
        return prompt, params | ({"temperature": 1.0, "seed": seed} if seed % 2 else {})

    return [make(seed) for seed in range(count)]


def strike(fleet, name, fault):
    """Returns when the worker is back."""
    if fault == "cut":
        fleet.switches[name].cut()
    elif fault in ("freeze", "long freeze"):
        fleet.signal(name, signal.SIGSTOP)
        time.sleep(7.5 if fault == "long freeze" else 1.0)
        fleet.signal(name, signal.SIGCONT)
    else:
        fleet.signal(name, signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        fleet.workers[name].popen.wait(60)
        fleet.start(name)
        fleet.join(name)


def test_no_request_is_lost_or_wrong_and_no_block_is_held(checkpoints, tmp_path, pytestconfig):
    count, blows = (2000, 50) if pytestconfig.getoption("full_size") else (150, 5)
    model, rng = checkpoints("llama"), random.Random(1)
    requests, kinds = make_requests(rng, count), ["kill", "freeze", "long freeze", "drain", "cut"] * (blows // 5)
    plan = [(rng.choice(NAMES), fault) for fault in rng.sample(kinds, blows)]
    with start_fleet(model, tmp_path, NAMES, *POOLS, "--drain-timeout", 0.5) as fleet:
        fleet.restore(router := fleet.router("--remote-prefill", "always"))
        progress = threading.Semaphore(0)

        def run(request):
            with router.stream(request[0], **request[1]) as (_, tokens):
                progress.release()
                return list(tokens)

        with ThreadPoolExecutor(16) as clients, ThreadPoolExecutor(4) as strikers:
            replies, recovering, wave = [], {}, count // blows
            for index, (name, fault) in enumerate(plan):
                if name in recovering:
                    recovering.pop(name).result()
                replies += [clients.submit(run, request) for request in requests[index * wave : (index + 1) * wave]]
                # Every fault lands in the middle of a wave, and may overlap those of other workers.
                for _ in range(wave if index else wave // 2):
                    assert progress.acquire(timeout=120), [reply.exception() for reply in replies if reply.done()]
                recovering[name] = strikers.submit(strike, fleet, name, fault)
            for recovery in recovering.values():
                recovery.result()
        received, expected = [reply.result() for reply in replies], Undisturbed(model).many(requests)
        assert [index for index in range(count) if received[index] != expected[index]] == []
        fleet.restore(router)
        router.assert_at_rest()
        metrics = router.metrics()
        resumes = sum(value for name, value in metrics.items() if "resumes_total" in name)
        print(f"{count} requests, {dict(Counter(kinds))}, {resumes:.0f} resumes")
        assert metrics["disagg_requests_total{finished}"] == count and resumes > 0
        assert not any("Traceback" in process.log for process in fleet.everyone)


def test_conversations_that_roam_among_failing_workers_get_the_right_replies(checkpoints, tmp_path, pytestconfig):
    rounds = 4 if pytestconfig.getoption("full_size") else 1
    with ExitStack() as stack:
        roaming = Roaming(stack, checkpoints("llama"), tmp_path)
        roaming.run(30 * rounds, ["kill", "freeze", "drain"] * rounds)
        print(f"{len(roaming.replies)} turns, with hits in {dict(roaming.seen)}")
        assert roaming.seen["peer"] > 30 * rounds and roaming.seen["host"] + roaming.seen["disk"] > 0
        held = "disagg_kv_blocks{active}", "disagg_kv_blocks{leased}"
        wait_for(lambda: not any(worker.metrics()[name] for worker in roaming.workers for name in held))
        roaming.check_that_a_conversation_follows_a_drain()


@pytest.mark.parametrize("plant", [plant.__name__ for plant in CACHE_PLANTS])
def test_roaming_conversations_show_a_planted_fault(checkpoints, tmp_path, pytestconfig, plant):
    if not pytestconfig.getoption("full_size"):
        pytest.skip("it takes minutes: run `make chaos`")
    with ExitStack() as stack:
        roaming = Roaming(stack, checkpoints("llama"), tmp_path, plant)
        with pytest.raises(AssertionError, match=r"a reply is wrong|a conversation was lost"):
            roaming.run(30, ["drain"])
            roaming.check_that_a_conversation_follows_a_drain()


def test_memory_and_open_files_do_not_grow(checkpoints, pytestconfig):
    if not pytestconfig.getoption("full_size"):
        pytest.skip("it takes minutes: run `make chaos`")
    flags = "--log-level", "warning", "--kv-transport", "tcp", "--kv-host-cache-bytes", 2**22  # which soon fills
    with serve(checkpoints("llama"), *SMALL, *flags) as cluster:
        processes, usage = psutil.Process(cluster.process.popen.pid).children(), []

        def run(seed):
            with cluster.stream(random_prompt(1 + seed % 50, seed), max_tokens=4, logprobs=seed % 3) as (_, tokens):
                return next(tokens) if seed % 10 == 0 else list(tokens)  # one in ten leaves early

        for seeds in (range(2000), range(2000, 20_000)):
            with ThreadPoolExecutor(16) as clients:
                list(clients.map(run, seeds))
            cluster.assert_at_rest()
            wait_for(lambda: time.sleep(6) or cluster.http.get("/ready").is_success)  # idle connections expire
            usage.append([(process.memory_info().rss, process.num_fds()) for process in processes])
        print(usage)
    for early, late in zip(*usage, strict=True):
        assert late[0] <= 1.1 * early[0] and late[1] <= 1.1 * early[1]
