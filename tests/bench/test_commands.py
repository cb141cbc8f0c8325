"""`disagg bench`, `profile` and `plan`, run as a user runs them."""

import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from disagg.bench.load.workload import Workload, synthetic
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.simulation import Setting, simulate
from disagg.router.scheduling.targets import Targets
from tests.support.cluster import COMMAND, SMALL, serve


def run(*arguments, fails=False):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert bool(done.returncode) == fails and "Traceback" not in done.stderr, done.stderr
    return done.stderr if fails else done.stdout


def test_bench_counts_what_a_real_cluster_counts_and_keeps_the_prefixes(checkpoints, tmp_path):
    rows = [
        {"timestamp": 400 * i, "input_length": 530, "output_length": 3 + i, "hash_ids": [0, i + 1]} for i in range(5)
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with serve(checkpoints("llama"), "--prefill", 0, "--api-key", "key", *SMALL) as cluster:
        flags = "bench", "--base-url", f"{cluster.url}/v1/", "--api-key", "key", "--ttft-target", 60, "--itl-target", 60
        result = json.loads(run(*flags, "--trace", trace, "--token-ids", "--json", "--plot", tmp_path / "plot.png"))
        cluster.http.headers["Authorization"] = "Bearer key"
        router, worker = cluster.metrics(), cluster.metrics("decode")
        table = run(*flags, "--limit", 3, "--input-len", 8, "--output-len", 4, "--rate", 20, "--rate", 40)
        assert "maximum context length" in run(*flags, "--limit", 1, "--input-len", 9000, fails=True)
        assert "--api-key" in run(*flags[:3], fails=True)
    (summary,) = result["runs"]
    assert summary["requests"] == router["disagg_requests_total{finished}"] == 5
    assert summary["output_tokens"] == router["disagg_inter_token_seconds_count"] + 5 == 25
    assert summary["prompt_tokens"] == 5 * 530 and result["goodput_rps"] == 2.5
    assert worker["disagg_prompt_tokens_total{cached}"] >= 512
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert table.count("3 of 3") == 2 and "Goodput: 40 requests/s" in table and "try --token-ids" in table


def test_bench_is_open_loop_on_another_server_and_counts_its_failures():
    everyone = threading.Barrier(8)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert len(body["messages"][0]["content"].split()) == 5 and "ignore_eos" not in body
            turn = everyone.wait(20)  # nobody is answered until all have asked
            self.send_response(429 if turn == 0 else 200)
            self.end_headers()
            deltas = [{"role": "assistant", "content": ""}, {"content": "a"}, {"content": "b"}, {}]
            for delta in deltas[: {0: 0, 1: 2}.get(turn, 4)]:
                event = {"choices": [{"delta": delta, "finish_reason": None if delta else "length"}]}
                self.wfile.write(f"data:{json.dumps(event)}\r\n\r\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = "--base-url", f"127.0.0.1:{server.server_port}", "--model", "m", "--endpoint", "/v1/chat/completions"
        result = json.loads(
            run("bench", *flags, "--no-ignore-eos", "--limit", 8, "--input-len", 5, "--rate", 20, "--json")
        )
        server.shutdown()
    (summary,) = result["runs"]
    assert summary["errors"] == {"429: ": 1, "the stream ended with no finish_reason": 1}
    assert summary["output_tokens"] == 12 and summary["good_share"] <= 0.75 and result["goodput_rps"] == 0


def test_a_profile_of_any_model_can_be_planned_with(checkpoints, tmp_path):
    path = tmp_path / "profile.json"
    assert "disagg plan --profile" in run("profile", checkpoints("deepseek_v2"), "--output", path, *SMALL)
    profile = Profile.load(str(path))
    assert (profile.capacity_tokens, profile.max_num_seqs, profile.layouts[0].kind) == (4096, 16, "mla")
    assert profile.held_share(1000) == 1
    table = run("plan", "--profile", path, "--gpus", 2, "--limit", 60, "--input-len", 40, "--output-len", 8)
    assert all(word in table for word in ("Simulated", "auto", "round-robin", "No verdict")) and "pay" not in table


def test_a_profile_has_its_models_windows(checkpoints, tmp_path):
    run("profile", checkpoints("qwen2"), "--output", path := tmp_path / "profile.json", *SMALL)
    assert Profile.load(str(path)).windows == (0, 21)


def test_a_windowed_models_profile_allows_requests_that_are_longer_than_its_pool(checkpoints, tmp_path):
    flags = "--num-kv-blocks", 20, "--max-model-len", 480, "--max-num-seqs", 4, "--dtype", "float32"
    run("profile", checkpoints("qwen2"), "--output", path := tmp_path / "profile.json", *flags)
    assert (profile := Profile.load(str(path))).max_model_len == 480 > profile.capacity_tokens
    flags = "--gpus", 1, "--limit", 30, "--input-len", 400, "--output-len", 8, "--max-model-len", 480, "--json"
    assert json.loads(run("plan", "--profile", path, *flags))["policies"]["colocated"]["goodput_rps"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_profile_that_a_full_disk_will_not_take_is_printed(checkpoints, tmp_path):
    arguments = map(str, ("profile", checkpoints("llama"), "--output", "/dev/full", *SMALL))
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("(No space left on device): the profile is printed instead\n")
    (path := tmp_path / "profile.json").write_text(done.stdout)
    assert Profile.load(str(path)).capacity_tokens == 4096


PLAN = "plan", "--limit", 300, "--input-len", 4000, "--output-len", 20, "--range-ratio", 0.5, "--json"
TARGETS = "--ttft-target", 0.5, "--itl-target", 0.02


def holds(name, prefill, decode, rate):
    arrivals = Workload(synthetic(300, 4000, 20, 0.5)).at_rate(rate)
    return simulate(Setting(Profile.load("h100-llama-8b"), Targets(0.5, 0.02)), name, prefill, decode, arrivals).run(30)


@pytest.mark.slow
def test_a_goodput_holds_and_no_split_does_much_better():
    policies = json.loads(run(*PLAN, *TARGETS, "--gpus", 4))["policies"]
    assert list(policies) == ["auto", "static", "colocated", "round-robin"]
    for name, found in policies.items():
        assert found["prefill"] + found["decode"] == 4 and found["good_share"] >= 0.9
        assert holds(name, found["prefill"], found["decode"], 0.95 * found["goodput_rps"])
        splits = [0] if name == "colocated" else [1, 2, 3]
        assert not any(holds(name, prefill, 4 - prefill, 1.1 * found["goodput_rps"]) for prefill in splits)


def test_a_rate_gives_the_fewest_gpus_and_a_split_can_be_fixed():
    policies = json.loads(run(*PLAN, *TARGETS, "--rate", 30, "--prefill", 2))["policies"]
    assert policies.pop("static")["gpus"] is policies.pop("round-robin")["gpus"] is None
    for name, found in policies.items():
        assert found["prefill"] == (2 if name == "auto" else 0)
        assert holds(name, found["prefill"], found["decode"], 30)
        assert not holds(name, found["prefill"], found["decode"] - 1, 30)


def test_targets_that_nothing_meets_are_said_to_be_so():
    result = json.loads(run(*PLAN, "--itl-target", 0.001))
    assert not any(found["goodput_rps"] for found in result["policies"].values()) and "loosen" in result["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan --profile nope", "one of h100-llama-8b"),
        ("plan --profile {tmp}/later.json", "later release"),
        ("plan --profile {tmp}/broken.json", "is not a profile"),
        ("plan --gpus 2 --prefill 2", "room for a decode worker"),
        ("plan --gpus 2 --rate 2", "not both"),
        ("plan --max-model-len 64", "raise --max-model-len"),
        ("bench --trace {tmp}/nope", "No such file"),
        ("bench --base-url {closed}", "cannot reach"),
        ("bench --base-url {closed} --rate 0", "above 0"),
        ("bench --base-url {closed} --plot {tmp}/plot.txt", ".png"),
        ("profile m --output {tmp}/no/p.json", "cannot write"),
    ],
)
def test_a_mistake_gets_one_clear_message(arguments, message, tmp_path):
    (tmp_path / "later.json").write_text('{"version": 3}')
    (tmp_path / "broken.json").write_text('{"version": 1}')
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        words = arguments.format(tmp=tmp_path, closed=f"127.0.0.1:{closed.getsockname()[1]}").split()
        assert message in run(*words, fails=True)
