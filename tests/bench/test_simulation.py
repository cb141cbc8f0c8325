"""Simulated clusters of H100s, under the real queue and placement."""

import math
from collections import Counter
from dataclasses import replace
from itertools import groupby
from statistics import fmean

import msgspec
import pytest

from disagg.bench.load.workload import Arrival, Workload, synthetic
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.simulation import Setting, Simulation, simulate
from disagg.protocol.step_time import StepTime
from disagg.router.scheduling.targets import Targets

H100 = Profile.load("h100-llama-8b")
SETTING = Setting(H100, Targets(1.0, 0.025))


def load(rate, count=400, prompt=3000, output=60):
    return Workload(synthetic(count, prompt, output, 0.9)).at_rate(rate)


def good_share(simulation, outcomes=None):
    simulation.run()
    return fmean(outcome.meets(SETTING.targets) for outcome in outcomes or simulation.outcomes)


def with_steps(step_time, **more):
    return msgspec.structs.replace(H100, step_time=step_time, **more)


def test_one_worker_waits_as_queueing_theory_says():
    """Poisson arrivals and a fixed service time, one at a time: Pollaczek and Khinchine's mean wait."""
    profile = with_steps(StepTime(0.1, 0, 0, 0, 0, 0), max_num_batched_tokens=64)
    arrivals = Workload(synthetic(8000, 64, 1, 0)).at_rate(6)
    (simulation := simulate(Setting(profile, Targets(100, 1)), "colocated", 0, 1, arrivals)).run()
    wait_s = 0.6 * 0.1 / (2 * (1 - 0.6))
    assert fmean(outcome.ttft_s for outcome in simulation.outcomes) - 0.1 == pytest.approx(wait_s, rel=0.15)


@pytest.mark.parametrize("policy", ["auto", "static", "colocated", "round-robin"])
def test_shared_prefixes_are_computed_once_and_no_block_is_left_held(policy):
    arrivals = [Arrival(index, 2100, 5, (7, 8, 9, 100 + index, 1)) for index in range(10)]
    (simulation := simulate(SETTING, policy, int(policy != "colocated"), 1, arrivals)).run()
    assert sum(worker.computed_tokens for worker in simulation.workers.values()) == 10 * 2100 - 9 * 1536
    assert not any(worker.held_tokens for worker in simulation.workers.values())
    assert [outcome.output_tokens for outcome in simulation.outcomes] == [5] * 10


@pytest.mark.parametrize("policy", ["auto", "static", "colocated"])
@pytest.mark.parametrize("short_ones", [0, 200])
def test_a_windowed_model_serves_requests_that_are_longer_than_its_pool(policy, short_ones, tmp_path):
    """These are the sizes of Gemma-4-26B-A4B on an H100."""
    sizes = {"capacity_tokens": 81_024, "max_model_len": 262_144, "windows": (0, *[1024] * 9)}
    (path := tmp_path / "profile.json").write_text(msgspec.structs.replace(H100, **sizes).to_json())
    arrivals = [Arrival(index / 10, 500, 5) for index in range(short_ones)] + [Arrival(21, 200_000, 50)]
    setting = Setting(Profile.load(str(path)), Targets(100, 1))
    (simulation := simulate(setting, policy, int(policy != "colocated"), 1, arrivals)).run()
    assert [outcome.output_tokens for outcome in simulation.outcomes] == [5] * short_ones + [50]
    assert simulation.outcomes[-1].meets(setting.targets)


def test_too_few_prefill_workers_are_no_cliff():
    auto, static = (simulate(SETTING, policy, 1, 3, load(30)) for policy in ("auto", "static"))
    assert good_share(auto) > 0.95 and good_share(static) < 0.5
    assert auto.reasons["prefill_backed_up"] > 50


def test_under_little_load_prefill_is_remote():
    (simulation := simulate(SETTING, "auto", 2, 2, load(3, 100))).run()
    assert simulation.remote_prefills > 90


def test_a_slow_link_is_avoided():
    auto, static = (simulate(replace(SETTING, link_gbps=5), policy, 2, 2, load(8)) for policy in ("auto", "static"))
    assert good_share(auto) > 0.95 and good_share(static) < 0.5
    assert auto.reasons["slow_link"] > 100


@pytest.mark.parametrize("fault", ["slow steps", "slow link"])
def test_a_poor_prefill_worker_gets_less(fault):
    simulation = Simulation(SETTING, "static", 3000)
    simulation.send_all(load(8))
    terms = msgspec.structs.astuple(H100.step_time)
    slow = with_steps(StepTime(*(3 * term for term in terms[:5]), H100.step_time.knee_tokens))
    poor = simulation.add_worker("prefill", *((slow,) if fault == "slow steps" else (None, 3)))
    sound = simulation.add_worker("prefill")
    simulation.resize("decode", 2)
    assert good_share(simulation) > 0.9
    assert poor.computed_tokens < 0.3 * sound.computed_tokens


def test_several_routers_do_about_as_well_as_one():
    one, four = (simulate(replace(SETTING, routers=count), "auto", 2, 4, load(58)) for count in (1, 4))
    assert good_share(four) > good_share(one) - 0.05 > 0.85


@pytest.mark.parametrize("routers", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_desired_replicas_follow_a_load_that_triples_and_falls_again(routers):
    """An autoscaler reads them every 15 s, and a new worker takes 30 s to start."""
    phases, arrivals = [(5, 150), (15, 330), (5, 300)], []
    for rate, seconds in phases:
        start = arrivals[-1].at_s if arrivals else 0
        arrivals += [replace(a, at_s=a.at_s + start) for a in load(rate, rate * seconds, 6000, 40)]
    simulation, history = simulate(replace(SETTING, routers=routers), "auto", 1, 1, arrivals), []

    def autoscale():
        wanted = {
            role: max(r.scaling.desired[role] for r in simulation.routers.values()) for role in ("prefill", "decode")
        }
        history.append(wanted)
        for role, count in wanted.items():
            simulation.clock.at(simulation.clock.now + 30, simulation.resize, role, count)
        simulation.clock.at(simulation.clock.now + 15, autoscale)

    simulation.clock.at(15, autoscale)
    settled = [outcome for outcome in simulation.outcomes if outcome.due_s > 150 + 90]
    assert good_share(simulation, settled) > 0.98
    low, high, after = (sum(history[at // 15].values()) for at in (120, 450, 740))
    computing = 15 * H100.step_time.prompt_seconds(0, 6000, 8192)
    assert low < high <= math.ceil(2 * computing) + 1 and after <= low + 1 and after < high
    for role in ("prefill", "decode"):
        counts = [count for count, _ in groupby(wanted[role] for wanted in history)]
        peak = counts.index(max(counts))
        assert counts[:peak] == sorted(counts[:peak]) and counts[peak:] == sorted(counts[peak:], reverse=True)


@pytest.mark.parametrize(("policy", "role"), [("auto", "prefill"), ("colocated", "decode")])
def test_work_that_was_shed_or_done_locally_is_counted(policy, role):
    desired = Counter()
    for shed in (0, 2):
        simulation = simulate(SETTING, policy, 1, 3, arrivals := load(20, 800, 6000, 5))
        scaling = simulation.routers[b"0"].scaling
        for arrival in arrivals * shed:
            simulation.clock.at(arrival.at_s, scaling.on_offered)
        simulation.run()
        desired[shed] = scaling.desired[role]
    assert desired[0] >= 4 and desired[2] >= 2.2 * desired[0]
    assert (scaling.desired["prefill"] == 0) == (policy == "colocated")


def test_a_new_router_asks_for_no_fewer_until_it_has_watched():
    simulation, seen = simulate(SETTING, "auto", 3, 5, load(1, 30)), []
    simulation.clock.at(10, lambda: seen.append(dict(simulation.routers[b"0"].scaling.desired)))
    simulation.run()
    assert [*seen, simulation.routers[b"0"].scaling.desired] == [
        {"prefill": 3, "decode": 5},
        {"prefill": 1, "decode": 1},
    ]


def test_no_prefill_worker_is_desired_after_two_idle_minutes_until_a_request_comes():
    (simulation := simulate(SETTING, "auto", 1, 1, load(1, 2))).run()
    router = simulation.routers[b"0"]

    def desired_after(seconds):
        router.on_tick(simulation.clock.now + seconds)
        return router.scaling.desired["prefill"]

    assert [desired_after(100), desired_after(130)] == [1, 0]
    router.scaling.on_offered()
    assert desired_after(131) == 1
