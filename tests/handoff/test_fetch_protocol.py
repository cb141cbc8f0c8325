"""Long random runs and Hypothesis's state machine, over the workers of `support/fetching.py`."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from disagg.decode import prefetches
from disagg.decode.fetches import Fetches
from disagg.engine.sequence import Sequence
from disagg.prefill.loans import Loans
from tests.support.fetching import FetchingWorld
from tests.support.world import MODELS, SIZE


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr("disagg.kvcache.groups.recurrent.LEAST_GAP", 4)
    monkeypatch.setattr("disagg.kvcache.groups.recurrent.MILESTONE_TOKENS", 12)
    monkeypatch.setattr("disagg.decode.fetches.BATCH_BYTES", 400)  # two or three blocks
    monkeypatch.setattr("disagg.decode.fetches.PATIENCE_S", 0.3)


def run(seed, fault_rate, model):
    world = FetchingWorld(seed, fault_rate, model)
    rng = world.rng
    for turn in range(30):
        world.submit(rng.choices(range(3), k=rng.randint(1, 12)), rng.randint(1, 12), rng.choice([None, -1, -1, -2]))
        for _ in range(rng.randrange(8)):
            world.advance(60)
            if rng.random() < 0.1:
                world.pick().evict_all()
        if turn % 6 == 3:
            world.drain(rng.randrange(3))
        elif turn % 6 == 5:
            world.stop_drained()
    world.finish()
    return world.seen


@pytest.mark.parametrize("model", MODELS)
def test_fetches_evictions_and_drains_change_no_reply_and_leak_no_block(model):
    seen = sum((run(seed, (0, 0.02, 0.1)[seed % 3], model) for seed in range(6)), Counter())
    events = "fetches", "failed fetches", "copies from a host tier", "evictions during a fetch", "moved streams"
    assert all(seen[event] >= 3 for event in events), seen


@pytest.mark.parametrize("model", MODELS)
def test_a_drain_moves_a_stream_and_an_idle_conversation_with_their_kv(model, monkeypatch):
    monkeypatch.setattr("disagg.decode.fetches.PATIENCE_S", 100)
    world = FetchingWorld(0, 0.0, model)
    idle = world.submit([1] * 22, 1, worker=(first := world.pick(0)), prefill=None)
    hashes = first.cache.hashes(Sequence("", idle.job).kv)
    for _ in range(5):  # a rolling upgrade, in which the conversation must move more than once
        world.finish()
        world.drain(0)
        world.advance(2000)
        world.stop_drained()
    assert max(worker.cache.blocks_held(hashes, worker.host) for worker in world.alive.values()) == 20 // SIZE
    stream = world.submit([2] * 20, 36, worker=(last := world.pick(-1)), prefill=None)
    while len(stream.output) < 3:
        world.advance()
    world.drain(-1)
    world.finish()
    known, origin = stream.origins[-1]
    assert stream.worker != last.name and known - origin.cached_tokens <= 2 * SIZE


INDEX = st.integers(0, 5)
TOKENS = st.lists(st.integers(0, 2), min_size=5, max_size=12)


class Cluster(RuleBasedStateMachine):
    world = None

    @initialize(model=st.sampled_from(list(MODELS)), seed=st.integers(0, 99))
    def start(self, model, seed):
        self.world = FetchingWorld(seed, 0.0, model)
        self.world.submit([0, 1] * 6, 12)
        self.world.finish()

    @rule(new=TOKENS, output=st.integers(1, 12), after=st.sampled_from([None, 0, -1, -2]), events=st.integers(0, 150))
    def submit(self, new, output, after, events):
        self.world.submit(new, output, after)
        self.world.advance(events)

    @rule(events=st.integers(1, 300), fault_rate=st.sampled_from([0, 0, 0.3]))
    def let_time_pass(self, events, fault_rate):
        """Meanwhile messages may be lost, repeated and reordered, copies may fail, and leases may lapse."""
        self.world.fault_rate = fault_rate
        self.world.advance(events)
        self.world.fault_rate = 0

    @rule(revoke_first=st.booleans())
    def evict(self, revoke_first):
        if revoke_first:
            self.world.tick(revoke=True)
        for worker in self.world.alive.values():
            worker.evict_all()

    @rule(new=TOKENS, after=st.sampled_from([0, -1]), revoke_first=st.booleans())
    def evict_during_a_copy(self, new, after, revoke_first):
        """The other rules meet this moment only rarely."""
        self.world.submit(new, 4, after)
        for _ in range(200):
            if any(fetch.copies for worker in self.world.alive.values() for fetch in worker.fetches.entries.values()):
                self.evict(revoke_first)
                break
            self.world.advance()

    @rule(index=INDEX, events=st.integers(0, 200))
    def drain(self, index, events):
        self.world.stop_drained()
        self.world.drain(index)
        self.world.advance(events)

    def teardown(self):
        if self.world:
            self.world.finish()


def explore(examples, **more):
    limits = {"stateful_step_count": 25, "deadline": None, "suppress_health_check": list(HealthCheck)}
    options = settings(derandomize=True, database=None, max_examples=examples, **limits, **more)
    run_state_machine_as_test(Cluster, settings=options)


def test_the_state_machine_finds_nothing():
    explore(60)


def commit_a_fetch_whose_lease_was_lost(monkeypatch):
    fail = Fetches._fail

    def commit(self, fetch, reason):
        self._end(fetch, fetch.copied) if reason == "lease_lost" and not fetch.copies else fail(self, fetch, reason)

    monkeypatch.setattr(Fetches, "_fail", commit)


def let_lent_blocks_be_evicted(monkeypatch):
    offer = Loans._offer
    monkeypatch.setattr(Loans, "_offer", lambda self, loan, hashes: (offer(self, loan, hashes), self._give_back(loan)))


def keep_what_a_drain_never_sent(monkeypatch):
    end = prefetches._Landing.end

    def end_with_all(self, loaded):
        end(self, [(key, block) for key, block in self._blocks.items() if key not in self._cache.pools])

    monkeypatch.setattr(prefetches._Landing, "end", end_with_all)


@pytest.mark.parametrize(
    "plant", [commit_a_fetch_whose_lease_was_lost, let_lent_blocks_be_evicted, keep_what_a_drain_never_sent]
)
def test_the_state_machine_finds_a_planted_fault(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="a reply is wrong"):
        explore(2000, phases=[Phase.generate], report_multiple_bugs=False)
