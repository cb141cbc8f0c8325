"""Tenants on a simulated H100, under the real queue and placement. `benchmarks.fairness` has more loads."""

import pytest

from disagg.bench.sim.profile import Profile
from disagg.bench.sim.simulation import Setting
from disagg.protocol.sampling import FLEX_PRIORITY
from disagg.router.scheduling.targets import Targets
from tests.support.contention import Contention, Source

SETTING = Setting(Profile.load("h100-llama-8b"), Targets(1.0, 0.05))
CAPACITY, SECONDS = 23, 60  # requests of 3,000 and 60 tokens a second, on two workers
GREEDY, LIGHT = Source("greedy", 10 * CAPACITY, 3000, 60), Source("light", 2, 3000, 60)


def run(*sources, **options):
    return Contention(SETTING, 1, 1, sources, SECONDS, queue_limit=200, **options)


@pytest.fixture(scope="module")
def one_queue():
    simulation = run(GREEDY, LIGHT, is_fair=False)
    assert sum(outcome.last_s > 0 for outcome in simulation.outcomes) / SECONDS < CAPACITY
    return simulation


def test_a_light_tenant_meets_its_targets_beside_one_that_offers_ten_times_the_capacity(one_queue):
    fair = run(GREEDY, LIGHT)
    assert fair.good_share("light") >= 0.95 and one_queue.good_share("light") < 0.5
    assert fair.work_s() >= 0.9 * one_queue.work_s()


def test_one_tenants_ordinary_requests_meet_their_targets_beside_its_own_flood_of_flex_ones(one_queue):
    simulation = run(GREEDY._replace(priority=FLEX_PRIORITY), LIGHT, is_fair=False)
    assert simulation.good_share("light") >= 0.95 and simulation.work_s() >= 0.9 * one_queue.work_s()


@pytest.mark.parametrize("other", [GREEDY, Source("", 200, 500, 150), Source("", 20, 20_000, 60)], ids=str)
def test_two_greedy_tenants_get_the_clusters_time_by_weight(other):
    both = run(GREEDY, other._replace(name="other", weight=3))
    assert both.work_s("greedy") / both.work_s() == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize("is_fair", [False, True])
def test_long_prompts_finish_among_a_flood_of_short_ones(is_fair):
    sources = Source("short", 150, 500, 20), Source("long", 0.2, 40_000, 20)
    simulation = Contention(SETTING, 1, 1, sources, SECONDS, is_fair, queue_limit=10**6)
    pairs = zip(simulation.outcomes, simulation.sources, strict=True)
    early = [(outcome, source) for outcome, source in pairs if outcome.due_s < SECONDS / 3]
    long, short = ([o.ttft_s for o, source in early if source.name == name] for name in ("long", "short"))
    assert len(long) > 1 and min(long) > 0 and max(long) < (10 if is_fair else max(short) + 10)
