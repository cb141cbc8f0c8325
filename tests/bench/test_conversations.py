"""Reading conversations, and replaying them live and in the simulator."""

import gzip
import json
import shutil
from collections import Counter
from dataclasses import replace
from itertools import takewhile

import msgspec
import pytest

from disagg.bench.load.agents import holds_conversations, read_conversations
from disagg.bench.load.conversations import Agent, Conversations, Replay, all_turns
from disagg.bench.load.outcomes import STILL_WAITING
from disagg.bench.load.prompts import make_turn_prompt
from disagg.bench.load.segments import UnboundedCache
from disagg.bench.load.workload import Arrival
from disagg.bench.sim.closed_loop import ClosedLoop
from disagg.bench.sim.policies import POLICIES, RoutingPolicy, Sticky
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.simulation import Setting, simulate
from disagg.config.errors import DisaggError
from disagg.protocol.layout import KVLayout
from disagg.router.scheduling.targets import Targets
from tests.bench.test_commands import run
from tests.support.cluster import serve
from tests.support.conversations import conversation, save_conversations
from tests.support.templates import SHARED

H100 = Profile.load("h100-llama-8b")
STATE = KVLayout(kind="state", layers=30, heads=16, head_dim=2**15, dtype="bfloat16", block_size=1)
LONG = {"turns": 30, "first": 40_000, "growth": 600, "shared": 8192, "think_s": 10.0, "output": 60}


def request(tokens, ids, think=0, **more):
    return {"type": "n", "in": tokens, "out": 5, "hash_ids": ids, "think_time": think, **more}


def common(one, other):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def read(tmp_path, *documents):
    (path := tmp_path / "trace.json").write_text(json.dumps(documents))
    return read_conversations(path)


def test_a_file_a_folder_and_any_archive_give_the_same_conversations(tmp_path):
    folder = save_conversations(tmp_path / "traces", 3)
    (folder / "._trace_0000.json").write_bytes(b"\0\5\x16\7")
    expected, text = read_conversations(folder), (folder / "trace_0000.json").read_text()
    for kind in ("xztar", "gztar", "zip"):
        archive = tmp_path / shutil.make_archive(tmp_path / "all", kind, tmp_path, "traces")
        assert holds_conversations(archive) and read_conversations(archive) == expected
    pretty = json.dumps(json.loads(text), indent=1).replace("\n", "\r\n")
    for data in (pretty.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode()), text.encode()):
        (path := tmp_path / "one").write_bytes(data)
        assert holds_conversations(path) and read_conversations(path) == expected[:1]
    assert len(expected) == 3 and read_conversations(folder, 2) == expected[:2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"requests": [{"in": 5', "is not a conversation"),
        ('{"requests": [{"in": 5}]}', "request 1 lacks `in` or `out`"),
        ('{"requests": [{"in": -5, "out": 1}]}', r"requests\[0\].in"),
        ('{"requests": [{"in": 5, "out": 1, "hash_ids": [1, 2]}]}', "each must stand for 64"),
        ('{"id": 1}', "no `requests`"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(DisaggError, match=f"bad.json .*{message}|bad.json {message}"):
        read_conversations(tmp_path)


def test_prompts_share_what_their_ids_say_and_replays_share_only_the_tools_and_system_prompt(tmp_path):
    ids = [[1, 2, 3], [1, 2, 3, 4, 5], [1, 2, 3, 4, 6, 7], [1, 2, 8], [1, 2, 3, 4, 6, 7, 9], [10, 11]]
    one = {"tool_tokens": 100, "system_tokens": 40, "requests": [request(64 * len(own), own) for own in ids]}
    first, second = read(tmp_path, one, one | {"tool_tokens": 30})

    def prompt(turns, index, replay=0):
        return make_turn_prompt(Agent(turns, replay, index).path, "salt", as_ids=True)

    for a, b in [(a, b) for a in range(6) for b in range(6)]:
        assert len(prompt(first, a)) == 64 * len(ids[a])
        assert common(prompt(first, a), prompt(first, b)) // 64 == common(ids[a], ids[b])
    assert common(prompt(first, 1), prompt(first, 1, replay=1)) // 64 == 2
    assert common(prompt(first, 1), prompt(second, 1, replay=1)) // 64 == 1
    cache = UnboundedCache()
    assert [cache.compute(turn.path) // 64 for turn in first] == [3, 2, 2, 1, 1, 2]


def test_a_turn_waits_for_its_think_time_and_for_its_subagents(tmp_path):
    subagent = {"type": "subagent", "requests": [request(70, [50]), request(80, [50], think=4)]}
    turns = [
        request(64, [1]),
        subagent,
        subagent,
        request(128, [1, 2], think=5),
        request(9999, []),
        request(130, [1, 2], think=900),
    ]
    trace = Conversations.select(read(tmp_path, {"requests": turns}), 1000, 300)
    replay, sent = Replay(trace, 1), []
    due = replay.after(Agent(trace.conversations[0], 7), 0.0)
    while len(sent) < 7:  # each reply takes a second
        agent = due.pop(due.index(min(due, key=lambda agent: agent.due_s)))
        sent.append((agent.due_s, agent.turn.prompt_tokens))
        due += replay.after(agent, agent.due_s + 1)
    assert sent == [(0, 70), (0, 70), (5, 80), (5, 80), (6, 128), (307, 130), (308, 64)] and trace.too_long == 1


def test_the_published_trace_has_its_published_figures():
    if not (path := SHARED / "data/agents/conversations.tar.xz").exists():
        pytest.skip("needs ../shared/data/agents")
    conversations = read_conversations(path)
    totals = Counter()
    for turns in conversations:
        cache = UnboundedCache()
        for turn in all_turns(turns):
            totals.update(prompt=turn.prompt_tokens, computed=cache.compute(turn.path), turns=1)
    assert (len(conversations), totals["turns"]) == (318, 15482 + 245)  # the second are those of sub-agents
    assert 1 - totals["computed"] / totals["prompt"] == pytest.approx(0.956, abs=0.002)


@pytest.mark.parametrize("route", [("--token-ids",), ("--endpoint", "/v1/chat/completions")])
def test_bench_keeps_conversations_going_and_counts_what_the_server_computed(checkpoints, tmp_path, route):
    words = "chat" in route[-1]  # a word takes six of this tokenizer's tokens
    shape = (
        {"first": 64, "growth": 8, "shared": 32, "block": 8} if words else {"first": 400, "growth": 40, "shared": 128}
    )
    folder = save_conversations(tmp_path / "traces", 5, think_s=0.2, **shape)
    (folder / "too_long.json").write_text(json.dumps(conversation(0, turns=2, first=5000)))
    with serve(checkpoints("llama"), "--prefill", 0, "--num-kv-blocks", 2048) as cluster:
        flags = "--base-url", cluster.url, "--trace", folder, "--ttft-target", 60, "--itl-target", 60, *route
        result = json.loads(run("bench", *flags, "--conversations", 3, "--duration", 4, "--json"))
        router, tokens = cluster.metrics(), cluster.http.get("/cluster").json()["prompt_tokens"]
    assert result["turns"] + 3 == router["disagg_requests_total{finished}"] > 8 and result["good_share"] == 1
    assert result["left_out"]["too_long"] == 2 and result["computed_tokens"] < tokens["computed"]
    assert result["cached_share_by_tier"]["pool"] > 0.6 and (words or 0.9 < result["computed_over_ideal"] < 1.3)


@pytest.fixture(scope="module")
def long_trace(tmp_path_factory):
    folder = save_conversations(tmp_path_factory.mktemp("long") / "traces", 20, **LONG)
    return Conversations.select(read_conversations(folder), None, 30)


def measure(trace, count, policy=POLICIES["auto"], profile=H100, **tiers):
    profile = msgspec.structs.replace(profile, capacity_tokens=200_000)
    return ClosedLoop(Setting(profile, Targets(3, 0.04), **tiers), policy, (0, 2), trace, count).measure(100)


@pytest.mark.parametrize("layouts", [H100.layouts, (*H100.layouts, STATE)], ids=["attention", "hybrid"])
def test_simulated_tiers_spare_what_a_pool_alone_computes_again(long_trace, layouts):
    profile = msgspec.structs.replace(H100, layouts=layouts, load_rates={"disk": 2e10})
    assert measure(long_trace, 20, profile=profile)["computed_over_ideal"] > 5
    for tier in ("host", "disk"):
        report = measure(long_trace, 20, profile=profile, **{f"{tier}_bytes": 200 * 10**9})
        assert 1 <= report["computed_over_ideal"] < 1.25 and report["cached_share_by_tier"][tier] > 0.2


def test_a_simulated_pool_holds_more_conversations_of_a_windowed_model(long_trace):
    windowed = msgspec.structs.replace(H100, windows=(0, *[1024] * 5))
    assert measure(long_trace, 20, profile=windowed)["computed_over_ideal"] < 1.25  # and over 5 with no windows


def test_a_simulated_conversation_moves_by_fetching_where_a_baseline_would_recompute(long_trace):
    restless = RoutingPolicy(Sticky(affinity=0), fetches=False)
    ours, theirs = (measure(long_trace, 24, policy, host_bytes=200 * 10**9) for policy in (POLICIES["auto"], restless))
    assert ours["cached_share_by_tier"]["peer"] > 0 and ours["computed_over_ideal"] < 1.1
    assert "peer" not in theirs["cached_share_by_tier"] and theirs["computed_over_ideal"] > 1.3


def test_a_simulated_turn_counts_as_finished_only_once_it_has_ended(long_trace):
    loop = ClosedLoop(Setting(H100, Targets(1, 0.04)), POLICIES["auto"], (0, 1), long_trace, 24, warm_up_s=0)
    report = loop.measure(20)
    assert report["errors"][STILL_WAITING] > 0
    assert 0 < round(report["turns_per_s"] * 20) <= report["turns"] - report["errors"][STILL_WAITING]


def test_a_cluster_with_twice_the_conversations_that_it_holds_does_not_thrash(tmp_path):
    shape = LONG | {"turns": 100, "first": 60_000, "growth": 100}
    trace = Conversations.select(read_conversations(save_conversations(tmp_path / "traces", 4, **shape)), None, 30)
    setting = Setting(H100, Targets(1, 0.04), host_bytes=200 * 10**9)  # which holds about 26 of them
    loops = [ClosedLoop(setting, POLICIES["auto"], (0, 1), trace, count, warm_up_s=200) for count in (20, 48)]
    full, overloaded = (loop.measure(200) for loop in loops)
    assert full["good_share"] > 0.9 and overloaded["turns_per_s"] > 0.85 * full["turns_per_s"]
    assert overloaded["errors"][STILL_WAITING] > 10 and overloaded["waiting"] > 10


@pytest.mark.parametrize("link_gbps", [200, 2])
@pytest.mark.parametrize("prefill", [0, 2])
def test_a_popular_cold_prefix_spreads_and_is_not_computed_for_each_request(link_gbps, prefill):
    arrivals = [Arrival(0.001 * index, 16_500, 200, (*range(32), 100 + index)) for index in range(64)]
    simulation = simulate(
        replace(Setting(H100, Targets(2, 0.025)), link_gbps=link_gbps), "auto", prefill, 4 - prefill, arrivals
    )
    simulation.run()
    workers = simulation.workers.values()
    assert sum(worker.computed_tokens for worker in workers) < (1.5 if link_gbps == 200 else 8) * 16_500
    assert min(worker.engine.busy_s for worker in workers) > 0.3 * max(worker.engine.busy_s for worker in workers)


def test_plan_finds_the_most_conversations_under_each_policy(tmp_path):
    folder = save_conversations(tmp_path / "traces", 4, **LONG | {"first": 100_000, "turns": 20, "output": 200})
    flags = "plan", "--trace", folder, "--gpus", 1, "--kv-host-cache-bytes", 200 * 10**9, "--max-think-time", 20
    result = json.loads(run(*flags, "--ttft-target", 5, "--itl-target", 0.04, "--json"))
    auto, sticky, pool_only = (result["policies"][name] for name in ("auto", "sticky", "pool-only"))
    assert min(auto["conversations"], sticky["conversations"]) > pool_only["conversations"] > 0
    assert (auto["prefill"], auto["decode"]) == (0, 1) and auto["good_share"] >= 0.9 <= auto["computed_over_ideal"]
    assert result["notes"][0].startswith("No verdict")
    assert "not --rate" in run("plan", "--trace", folder, "--rate", 1, fails=True)
    assert "give --conversations" in run("bench", "--trace", folder, fails=True)
    assert "needs a --trace of conversations" in run("bench", "--conversations", 2, fails=True)
