"""The order of the queue, preemption and shedding, with no processes."""

import logging
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from msgspec.structs import replace

from disagg.protocol.messages import Accepted, Missing, Origin, Refused, Token, Tokens
from disagg.protocol.sampling import FLEX_PRIORITY, Sample
from disagg.router.cluster.views import WorkerView
from disagg.router.scheduling.routed import Failure
from disagg.router.tenants import Tenant
from tests.support.workers import STEP_TIME, Bench, worker_view

A, B, HEAVY = Tenant(name="a", keys=[]), Tenant(name="b", keys=[]), Tenant(name="heavy", keys=[], weight=3)


def one_worker(places, **settings):
    return Bench(worker_view("d", "decode", places=places), ttft_target=1000, itl_target=10, **settings)


def serve_in_turn(bench, count):
    """Finish attempts in the order of their starts, and return their names."""
    for index in range(count):
        bench.finish(bench.attempts[index])
    return [attempt.partition("/")[0] for attempt in bench.attempts[:count]]


def test_the_queue_is_ordered_by_priority_and_then_by_arrival():
    bench = one_worker(1)
    for name, priority in (("first", -9), ("flex", FLEX_PRIORITY), ("late", 5), ("a", 0), ("urgent", -1), ("b", 0)):
        bench.offer(name, priority=priority)
    assert serve_in_turn(bench, 6) == ["first", "urgent", "a", "b", "late", "flex"]
    assert [start.job.rank.priority for *_, start in bench.starts] == [-9, -1, 0, 0, 5, FLEX_PRIORITY]


def test_tenants_get_the_workers_time_by_weight_whatever_the_size_of_their_requests():
    bench = one_worker(1)
    for index in range(200):
        bench.offer(f"a-{index}", tenant=A, length=4)
        bench.offer(f"heavy-{index}", tenant=HEAVY, length=39)
    served = Counter(name.partition("-")[0] for name in serve_in_turn(bench, 180))
    # A token of prompt takes 1 ms, and a step of one decode 11 ms.
    assert (39 + 11) * served["heavy"] / ((4 + 11) * served["a"]) == pytest.approx(3, rel=0.05)


def test_a_tenant_or_a_batch_that_is_alone_gets_every_place():
    bench = one_worker(64)
    bench.offer("other", tenant=B)
    bench.finish("other/1")
    bench.offer("batch", 1024, tenant=A)
    assert (len(bench.attempts), len(bench.dispatcher.queue)) == (1 + 64, 1024 - 64)


def test_a_short_request_takes_the_place_of_a_batchs_youngest_choice_which_later_resumes():
    bench = one_worker(16)
    batch = bench.offer("batch", 1024)
    bench.hear(Tokens([Token(attempt, 0, Sample(7), None, Origin(None, 0)) for attempt in bench.attempts]))
    bench.offer("short")
    (victim,) = [request for request in batch if request.attempt in bench.released]
    assert bench.attempts[16:] == ["short/1"] and batch.index(victim) >= 8
    assert [start.job.rank.is_extra_choice for *_, start in bench.starts] == [False] * 8 + [True] * 8 + [False]
    bench.finish("short/1")
    assert (bench.attempts[-1], bench.starts[-1][2].job.output) == (f"{victim.id}/2", [7])


def test_on_a_small_worker_a_short_request_waits_for_a_few_of_a_batch_and_not_for_all():
    bench = one_worker(2)
    bench.offer("batch", 1024)
    bench.offer("short")
    assert serve_in_turn(bench, 12).index("short") == 8


@pytest.mark.parametrize(
    ("running", "newcomer", "preempts"),
    [
        ({"priority": 1}, {"priority": 0}, True),
        ({"priority": 0}, {"priority": 1}, False),
        ({}, {}, False),
        ({"tenant": A}, {"tenant": B}, True),
        ({"tenant": A, "priority": -1}, {"tenant": B}, False),
    ],
)
def test_only_a_better_claim_preempts(running, newcomer, preempts):
    bench = one_worker(4)
    for index in range(4):
        bench.offer(f"old{index}", **running)
    bench.offer("new", **newcomer)
    assert (len(bench.released), "new/1" in bench.attempts) == (int(preempts), preempts)


def test_nothing_is_preempted_if_that_would_not_make_enough_room():
    bench = one_worker(4)
    bench.offer("small", priority=1)
    bench.hear(Accepted("small/1"))
    bench.scrape("d", running=1, free=1)
    bench.offer("long", length=40)
    assert (bench.released, bench.attempts) == ([], ["small/1"])


def test_an_urgent_prompt_is_not_held_back_by_a_backlog_that_it_will_pass_on_the_worker():
    bench = Bench(worker_view("d", "decode"), ttft_target=0.5)
    for index in range(30):
        bench.offer(f"flex{index}", priority=FLEX_PRIORITY, length=40)
    bench.offer("last flex", priority=FLEX_PRIORITY, length=40)
    bench.offer("urgent", length=40)
    assert bench.attempts[-1] == "urgent/1" and "last flex/1" not in bench.attempts


def test_a_full_queue_sheds_the_least_urgent_then_the_greediest_tenant_then_a_large_batch():
    bench = one_worker(1, max_queued_requests=24)
    bench.offer("running", priority=-9)
    flex, batch = bench.offer("flex", priority=FLEX_PRIORITY, tenant=B), bench.offer("batch", 20, tenant=A)
    singles = [request for index in range(3) for request in bench.offer(f"a{index}", tenant=A)]

    def waiting(requests):
        return sum(request in bench.dispatcher.queue for request in requests)

    assert bench.offer("more flex", priority=FLEX_PRIORITY, tenant=B) is None and not bench.received
    assert bench.offer("b", tenant=B) and (waiting(flex), waiting(batch)) == (0, 20)
    assert bench.offer("larger batch", 21, tenant=A) is None
    assert bench.offer("a3", tenant=A) and (waiting(batch), waiting(singles)) == (0, 3)
    rest = [bench.offer(f"more{index}", tenant=A) for index in range(20)]
    assert rest[-1] is None and bench.offer("b2", tenant=B) and waiting(rest[-2]) == 0
    assert {failure.status for failure in bench.received} == {429} and len(bench.dispatcher.queue) == 24


def test_every_prompt_counts_against_the_queues_limit_and_a_reply_that_has_begun_is_never_shed():
    bench = one_worker(64)
    taken = [bench.offer(f"batch{index}-", 1024) for index in range(20)]
    assert [batch is not None for batch in taken] == [True] * 4 + [False] * 16
    urgent = [bench.offer(f"urgent{index}-", 1024, priority=-1 - index) for index in range(20)]
    assert urgent[0] and all(request in bench.dispatcher.queue for request in taken[0][64:])
    assert len(bench.dispatcher.queue) <= 2 * 4096


def test_a_grammars_own_error_is_a_400_and_is_not_tried_again():
    bench = one_worker(1)
    bench.offer("r")
    bench.hear(Tokens([Token("r/1", 0, Sample(-1), "error", Origin(None, 0), "no text matches it")]))
    assert (bench.attempts, bench.received) == (["r/1"], [Failure(400, "no text matches it", blames_grammar=True)])


def test_default_targets_are_logged_and_come_down_after_a_slow_start_but_do_not_follow_load(caplog):
    def slowed(factor):
        return replace(STEP_TIME, base_s=0.01 * factor, early_token_s=0.001 * factor, token_s=0.001 * factor)

    caplog.set_level(logging.INFO)
    started_slowly = WorkerView(replace(worker_view("d", "decode").info, step_time=slowed(100)), "host")
    bench, seen = Bench(started_slowly, ttft_target=None, itl_target=None), []
    for factor in (100, 70, 1, 0.9, 5):
        bench.scrape("d", step_time=slowed(factor))
        seen.append(bench.dispatcher.targets)
    assert seen == [pytest.approx(each) for each in [(55, 8.8)] * 2 + [(0.55, 0.088)] * 3]
    assert [record.message.partition(", from")[0] for record in caplog.records] == [
        "the targets are 55 s to the first token and 8.8 s between tokens",
        "the targets are 0.55 s to the first token and 0.088 s between tokens",
    ]


class AnyTraffic(RuleBasedStateMachine):
    """Whatever happens, every choice ends exactly once, and the queue is left with nothing."""

    def __init__(self):
        super().__init__()
        self.bench, self.groups, self.cancelled = one_worker(10, max_queued_requests=40), [], set()

    def live(self):
        return self.bench.dispatcher.attempts_on("d")

    @rule(choices=st.sampled_from([1, 1, 3, 12, 30]), tenant=st.sampled_from([A, B, HEAVY]), priority=st.integers(0, 2))
    def offer(self, choices, tenant, priority):
        self.groups += filter(None, [self.bench.offer(f"{len(self.groups)}-", choices, tenant, priority)])

    @precondition(live)
    @rule(index=st.integers(0, 9), answer=st.sampled_from([Accepted, Refused, lambda name: Missing([name]), None]))
    def answer(self, index, answer):
        attempt = self.live()[index % len(self.live())]
        self.bench.hear(answer(attempt)) if answer else self.bench.finish(attempt)

    @precondition(lambda self: self.groups)
    @rule(index=st.integers(0, 99))
    def hang_up(self, index):
        group = self.groups[index % len(self.groups)]
        self.cancelled |= {request for request in group if request.placement or request in self.bench.dispatcher.queue}
        self.bench.dispatcher.cancel(*group)

    @rule()
    def tick(self):
        self.bench.now += 0.5
        self.bench.scrape("d", running=len(self.live()) - len(self.bench.dispatcher.workers["d"]._unscraped))
        self.bench.dispatcher.on_tick(self.bench.now)

    def teardown(self):
        for _ in range(2000):
            self.bench.scrape("d") if not self.live() else self.bench.finish(self.live()[0])
            if not (self.live() or self.bench.dispatcher.queue):
                break
        queue = self.bench.dispatcher.queue
        assert len(self.bench.received) + len(self.cancelled) == sum(map(len, self.groups))
        assert not (queue or queue._lines or queue._num_choices.total())
        assert not any(group[0].group.num_active for group in self.groups)


TestAnyTraffic = AnyTraffic.TestCase
TestAnyTraffic.settings = settings(max_examples=100, deadline=None, derandomize=True, database=None)
