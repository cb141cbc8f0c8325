"""Staying, fetching or recomputing; moving off a worker that stops; and the queue under overload."""

import pytest
from msgspec.structs import replace

from disagg.protocol.messages import Accepted, Adopt, Origin, Prefetch, Prefetched, Token, Tokens
from disagg.protocol.sampling import Sample
from disagg.router.scheduling.inputs import YIELDS_FOR
from disagg.router.scheduling.routed import ChoiceGroup
from tests.support.workers import CARD, Bench, hold, worker_view

LONG = replace(CARD, max_model_len=4096)
HINTS = list(range(20))  # of a prompt of 321 tokens, which takes 0.35 s and is 0.16 MB of KV
PROMPT = {"length": 321, "hints": HINTS, "card": LONG}


def worker(name, blocks=0, fetches=True, where=None, **gauges):
    view = worker_view(name, "prefill" if name.startswith("p") else "decode", card=LONG, fetches=fetches, **gauges)
    hold(view, [] if where else HINTS[:blocks], **({where: HINTS[:blocks]} if where else {}))
    return view


def cluster(*workers, **settings):
    return Bench(*workers, **{"ttft_target": 2.0} | settings)


def last_start(bench):
    name, prefill, start = bench.starts[-1]
    return name, prefill, *(peer and peer.id for peer in (start.source, start.prefill_source))


def first_token(attempt):
    return Tokens([Token(attempt, 0, Sample(7), None, Origin(None, 0))])


@pytest.mark.parametrize(
    ("holder", "other", "expected"),
    [
        ({}, {}, ("holder", None)),
        ({"where": "offloaded", "load_rates": {"host": 1e9}}, {}, ("holder", None)),
        ({"backlog_s": 0.2}, {"load_rates": {"peer": 4e6}}, ("holder", None)),
        ({"backlog_s": 1.5}, {"load_rates": {"peer": 4e6}}, ("other", "holder")),
        ({"backlog_s": 1.9}, {"load_rates": {"peer": 1e5}}, ("other", None)),
        ({"backlog_s": 1.9, "link_backlog_bytes": 4e6}, {"load_rates": {"peer": 4e6}}, ("other", None)),
        ({"backlog_s": 1.9, "where": "on_disk", "load_rates": {"disk": 1e5}}, {}, ("other", None)),
        ({"free": 10}, {}, ("other", "holder")),
        ({"free": 10, "fetches": False}, {}, ("other", None)),
        ({"free": 10}, {"fetches": False}, ("other", None)),
    ],
)
def test_a_request_stays_fetches_or_recomputes_whichever_is_quickest(holder, other, expected):
    (bench := cluster(worker("holder", 19, running=1, **holder), worker("other", **other))).submit("r", **PROMPT)
    assert last_start(bench)[::2] == expected


@pytest.mark.parametrize(("windows", "source"), [((), None), ((0, 1, 1, 1, 1, 1), "holder")])
def test_a_fetch_is_costed_by_the_windows_that_it_would_move(windows, source):
    holder = worker("holder", 19, running=1, backlog_s=1.9, windows=windows)
    (bench := cluster(holder, worker("other", load_rates={"peer": 4e5}, windows=windows))).submit("r", **PROMPT)
    assert last_start(bench)[::2] == ("other", source)


def test_a_pool_counts_as_holding_more_long_requests_of_a_windowed_model():
    full, windowed = (worker("d", windows=windows).largest_batch(8000) for windows in ((), (0, 32)))
    assert full == 2 and 3.9 < windowed < 4


def test_a_prefill_worker_fetches_a_conversation_from_the_worker_that_decodes_it():
    (bench := cluster(worker("d", 10), worker("p"), remote_prefill="always")).submit("r", **PROMPT)
    assert last_start(bench) == ("d", "p", None, "d")


def test_another_salts_hashes_name_no_source():
    bench = cluster(worker("holder", 19, running=1, free=10), worker("other"))
    bench.submit("r", **PROMPT | {"hints": [hint + 100 for hint in HINTS]})
    assert last_start(bench) == ("other", None, None, None)


def test_a_cached_prefix_takes_room_unless_a_running_request_holds_it():
    bench = cluster(view := worker("d", 19))
    bench.submit("first", **PROMPT)
    bench.hear(first_token("first/1"))
    bench.now = 1.0
    bench.scrape("d", running=1, free=10)
    bench.submit("second", **PROMPT)
    hold(view, others := [hint + 100 for hint in HINTS])
    bench.submit("unrelated", **PROMPT | {"hints": others})
    assert bench.attempts == ["first/1", "second/1"]


def test_requests_wait_for_the_cold_prefix_that_the_first_computes_and_then_fetch_it():
    bench = cluster(*(worker(f"d{index}", load_rates={"peer": 1e9}) for index in range(3)))
    bench.submit(*"abcdefghi", **PROMPT)
    ((first, _, _),) = bench.starts
    bench.hear(first_token("a/1"))
    hold(bench.dispatcher.workers[first], HINTS)
    bench.now = 0.5
    bench.scrape(first, running=1)
    sources = {(name == first, start.source and start.source.id) for name, _, start in bench.starts}
    assert sources == {(True, None), (False, first)}


def test_a_prefill_worker_decodes_only_when_the_decode_workers_are_clearly_worse():
    for gauges, mode, expected in (({}, "auto", ["d"]), ({"free": 2}, "auto", ["p"]), ({"free": 2}, "always", [])):
        (bench := cluster(worker("d", running=1, **gauges), worker("p"), remote_prefill=mode)).submit("r", **PROMPT)
        assert [name for name, _, _ in bench.starts] == expected


@pytest.mark.parametrize(("choices", "decoders"), [(1, {"p"}), (20, set())])
def test_a_batch_does_not_spill_from_full_decode_workers_to_a_prefill_worker(choices, decoders):
    bench = cluster(worker("d", places=1, running=1), worker("p"))
    bench.offer("r", choices)
    assert {name for name, _, _ in bench.starts} == decoders


def stopping_cluster(*others):
    bench = cluster(old := worker("old"))
    bench.submit("r", **PROMPT)
    bench.hear(first_token("r/1"))
    for other in others:
        bench.dispatcher.add_worker(other)
    bench.dispatcher.on_stopping(old, 0.0)
    return bench


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_stream_is_copied_off_a_stopping_worker_and_then_switches(is_answered):
    bench = stopping_cluster(new := worker("new"))
    ((target, copy),) = bench.others
    assert (target, type(copy), copy.source.id, copy.job.output) == ("new", Prefetch, "old", [7])
    bench.dispatcher.on_tick(0.5)
    assert bench.others[-1] == ("new", Adopt(copy.source)) and not bench.released
    bench.hear(Tokens([Token("r/1", 1, Sample(8), None)]))
    bench.hear(Prefetched(copy.attempt, 320)) if is_answered else bench.dispatcher.on_tick(3.0)
    assert bench.released == ["r/1"] and last_start(bench) == ("new", None, "old", None)
    assert bench.starts[-1][2].job.output == [7, 8] and new.num_requests == 1


@pytest.mark.parametrize("others", [[], [{"free": 2, "running": 1}], [{"fetches": False}], [{"weights": "other"}]])
def test_a_stream_that_has_nowhere_to_go_stays_on_its_stopping_worker(others):
    bench = stopping_cluster(*(worker("new", **other) for other in others))
    bench.dispatcher.on_tick(10.0)
    assert not bench.released and bench.attempts == ["r/1"]


def test_a_stream_that_ends_while_it_is_copied_leaves_no_load_behind():
    bench = stopping_cluster(new := worker("new"))
    bench.hear(Tokens([Token("r/1", 1, Sample(8), "stop")]), Prefetched(bench.others[0][1].attempt, 320))
    assert bench.attempts == ["r/1"] and not new.has_in_flight_load and not new.num_requests


def test_after_a_death_a_stream_resumes_from_a_surviving_copy():
    bench = cluster(worker("d"), worker("p"), remote_prefill="always")
    bench.submit("r", **PROMPT)
    bench.hear(first_token("r/1"))
    hold(bench.dispatcher.workers["p"], HINTS)
    bench.dispatcher.workers["p"].draining = True
    bench.dispatcher.add_worker(worker("new"))
    bench.dispatcher.remove_worker("d", 1.0)
    assert last_start(bench) == ("new", None, "p", None)


def overloaded():
    """A worker that has one place, which is taken."""
    bench = cluster(worker("d", 19, places=1))
    bench.submit("running")
    bench.hear(Accepted("running/1"))
    return bench


def order_of(bench):
    while len(bench.dispatcher.queue):
        bench.finish(bench.attempts[-1])
        bench.scrape("d")
    return [attempt.partition("/")[0] for attempt in bench.attempts[1:]]


def test_under_overload_cached_conversations_go_first_for_a_bounded_time():
    bench = overloaded()
    bench.submit("new", length=321, card=LONG)
    bench.now = 1.0
    bench.submit("cached", **PROMPT)
    bench.now = YIELDS_FOR * 2.0 + 1
    bench.submit("cached later", **PROMPT)
    assert order_of(bench) == ["cached", "new", "cached later"]


def test_a_priority_ranks_above_what_is_cached():
    bench = overloaded()
    bench.submit("cached", **PROMPT, group=ChoiceGroup(priority=1))
    bench.submit("new", length=321, card=LONG)
    assert order_of(bench) == ["new", "cached"]


def among_conversations():
    bench = cluster(worker("d", 19))
    for index in range(50):
        bench.submit(str(index), **PROMPT)
        bench.finish(f"{index}/1")
    bench.scrape("d")
    return bench


@pytest.mark.parametrize(("priority", "starts_at"), [(-1, [0]), (0, range(60, 2 * YIELDS_FOR))])
def test_a_long_late_prompt_waits_for_a_quiet_worker_unless_it_is_more_urgent(priority, starts_at):
    (bench := among_conversations()).scrape("d", running=1, free=400)
    bench.submit("long", length=4000, card=LONG, group=ChoiceGroup(priority=priority))
    while "long/1" not in bench.attempts:
        bench.now += 1
        bench.dispatcher.on_tick(bench.now)
    assert bench.now in starts_at


def test_among_cached_conversations_a_long_late_prompt_is_computed_in_the_background_for_a_bounded_time():
    (bench := among_conversations()).submit("long", length=4000, card=LONG)
    bench.submit("turn", **PROMPT)
    (_, _, long), (_, _, turn) = bench.starts[-2:]
    assert turn.attempt == "turn/1" and turn.job.rank < long.job.rank
    bench.dispatcher.on_tick(YIELDS_FOR * 2.0 + 1)
    assert bench.starts[-1][2].attempt == "long/2" and bench.starts[-1][2].job.rank == turn.job.rank
