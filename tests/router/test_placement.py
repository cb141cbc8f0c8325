from collections import Counter

import pytest
from msgspec.structs import replace

from disagg.protocol.messages import Accepted, Origin, Token, Tokens
from disagg.protocol.sampling import Sample
from disagg.router.cluster.prefixes import Chain
from disagg.router.scheduling.inputs import ClusterState, RequestFeatures
from disagg.router.scheduling.placement import place
from disagg.router.scheduling.targets import Targets
from tests.support.workers import CARD, STEP_TIME, Bench, hold, worker_view

LONG = replace(CARD, max_model_len=4096)
CHAIN = list(range(20))  # of a prompt of 321 tokens, which takes 0.35 s and is 0.16 MB of KV
SLOW = replace(STEP_TIME, base_s=0.03, early_token_s=0.003, token_s=0.003)


def worker(name, blocks=0, **gauges):
    view = worker_view(name, "prefill" if name.startswith("p") else "decode", card=LONG, **gauges)
    hold(view, CHAIN[:blocks])
    return view


def decide(*workers, mode="auto", output=100, long=321, **more):
    features = RequestFeatures(321, 321 + output, output, {("m-w", 16): Chain(CHAIN)}, **more)
    found = place(workers, features, ClusterState(mode, Targets(2.0, 0.2), 100, long, 0.0))
    return found and (found.decode.id, found.prefill and found.prefill.id, found.reason)


@pytest.mark.parametrize(
    ("decode", "prefill", "mode", "expected"),
    [
        ({}, {}, "auto", ("p", "default")),
        ({}, {"step_time": replace(STEP_TIME, token_s=0.0013)}, "auto", ("p", "default")),
        ({"blocks": 18}, {"blocks": 18}, "auto", ("p", "default")),
        ({"running": 63}, {"backlog_s": 0.15}, "auto", ("p", "default")),
        ({"blocks": 18}, {}, "auto", (None, "prefix_held")),
        ({}, {"backlog_s": 0.15}, "auto", (None, "prefill_backed_up")),
        ({}, {"step_time": SLOW}, "auto", (None, "faster_here")),
        ({"link_bytes_a_second": 1e5}, {}, "auto", (None, "slow_link")),
        ({}, {"link_bytes_a_second": 1e6}, "auto", ("p", "default")),
        ({}, {"link_bytes_a_second": 1e6, "link_backlog_bytes": 1e6}, "auto", (None, "slow_link")),
        ({}, {"weights": "other"}, "always", (None, "no_prefill_worker")),
        ({"blocks": 18}, {"backlog_s": 1}, "always", ("p", "always")),
        ({"running": 40}, {}, "never", (None, "never")),
    ],
)
def test_a_prompt_is_prefilled_where_it_costs_least_and_the_reason_is_given(decode, prefill, mode, expected):
    assert decide(worker("d", **decode), worker("p", **prefill), mode=mode)[1:] == expected


def test_with_a_tiny_model_prompts_still_go_to_the_prefill_workers_in_turn():
    def tiny(name, base_s):
        view = worker(name, step_time=replace(STEP_TIME, base_s=base_s, early_token_s=1e-6, token_s=1e-6))
        view.info = replace(view.info, step_time=view.step_time)
        return view

    bench = Bench(tiny("d", 2e-4), tiny("p1", 3e-4), tiny("p2", 2e-3), ttft_target=None, itl_target=None)
    for name in "abcd":
        bench.now += 1
        bench.submit(name)
    assert Counter(prefill for _, prefill, _ in bench.starts) == {"p1": 2, "p2": 2}


def test_a_prefix_is_worth_a_short_queue_but_not_a_long_one():
    assert decide(worker("d"), worker("p1"), worker("p2", 18, backlog_s=0.5), mode="always")[1] == "p2"
    assert decide(worker("d"), worker("p1"), worker("p2", 18, backlog_s=1.9), mode="always")[1] == "p1"


def test_a_prefill_worker_is_kept_for_long_prompts_if_they_need_it():
    workers = worker("d", running=62), worker("p", backlog_s=0.3)
    assert (decide(*workers)[1], decide(*workers, long=4000)[1]) == ("p", None)


def test_a_request_waits_for_kv_room_until_it_is_overdue_and_then_tries_anyway():
    assert decide(worker("d", free=2)) is None and decide(worker("d", free=2), waited_s=11)


def test_a_late_request_leaves_kv_room_for_one_that_can_be_on_time():
    snug = worker("d", running=1, free=30)
    assert [bool(decide(snug, waited_s=waited_s)) for waited_s in (0, 3, 11)] == [True, False, True]


def test_a_further_choice_joins_the_first_while_the_batch_has_a_place():
    assert decide(worker("d1", running=9), worker("d2"), worker("p"), mode="always", beside="d1")[:2] == ("d1", None)
    assert decide(worker("d1", running=64), worker("d2"), worker("p"), beside="d1")[:2] == ("d2", "p")


def test_a_short_reply_is_prefilled_locally_if_joining_the_batch_would_make_it_miss():
    workers = worker("d", running=10, backlog_s=0.2), worker("p")
    assert (decide(*workers, output=100)[1], decide(*workers, output=3)[1]) == ("p", None)


@pytest.mark.parametrize("worse", [{"step_time": SLOW}, {"running": 3}, {"free": 2}, {"speedup": 0.5}])
def test_a_slower_busier_or_fuller_decode_worker_is_passed_over(worse):
    assert decide(worker("d1", **worse), worker("d2"), worker("p"))[0] == "d2"


def test_workers_on_which_a_request_failed_are_the_last_resort():
    failed = frozenset({"d1", "p1"})
    assert decide(*map(worker, ("d1", "d2", "p1", "p2")), failed_on=failed)[:2] == ("d2", "p2")
    assert decide(worker("d1"), worker("p1"), failed_on=failed)[0] == "d1"


@pytest.mark.parametrize("best", [{"blocks": 19, "running": 9}, {"running": 2}, {"running": 9, "backlog_s": 0}])
def test_the_shortlist_keeps_the_one_good_worker_among_a_hundred(best):
    others = [worker(f"d{index}", running=8, backlog_s=0.7) for index in range(100)]
    assert decide(*others[:60], worker("d", **{"backlog_s": 0.7} | best), *others[60:])[0] == "d"


def test_scraped_load_decides_and_a_burst_does_not_herd():
    decoders = [worker("busy", running=6), worker("a"), worker("b")]
    bench = Bench(*decoders, worker("p", backlog_s=0.09), worker("p2"), remote_prefill="always")
    bench.submit(*map(str, range(18)))
    assert Counter(decode for decode, _, _ in bench.starts) == {"busy": 2, "a": 8, "b": 8}
    assert Counter(prefill for _, prefill, _ in bench.starts) == {"p": 6, "p2": 12}


def test_a_request_counts_once_whether_or_not_a_scrape_shows_it():
    bench = Bench(view := worker("d"))
    bench.submit("seen", "on its way")
    bench.hear(Accepted("seen/1"))
    bench.scrape("d", running=1)
    assert view.num_requests == 2
    bench.hear(Accepted("on its way/1"))
    bench.scrape("d", failed=True)
    assert view.num_requests == 2
    bench.hear(Tokens([Token("seen/1", 0, Sample(7), "length", Origin(None, 0))]))
    assert view.num_requests == 1
    bench.scrape("d", running=1)
    assert view.num_requests == 1


def test_targets_that_are_not_given_follow_the_fastest_worker():
    slow = worker("d1")
    slow.info = replace(slow.info, step_time=SLOW)
    bench = Bench(slow, worker("d2"), ttft_target=None, itl_target=None)
    bench.submit("r")
    assert bench.dispatcher.targets == pytest.approx((5 * 0.11, 8 * 0.011))
    assert bench.starts[0][2].itl_target_s == pytest.approx(0.088)
