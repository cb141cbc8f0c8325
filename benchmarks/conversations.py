"""Real conversations on one live worker, with and without a host tier, beside the simulator.

    python -m benchmarks.conversations TRACE [MODEL --profile PROFILE]

The pool holds a quarter of the conversations. Think times are cut short, so that the worker sets the pace.
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx
import uvloop
from msgspec.structs import replace

from benchmarks.measure import print_header, print_row
from benchmarks.profiles import RECIPES
from benchmarks.shapes import SHAPES, save_shape
from disagg.bench.load.agents import read_conversations
from disagg.bench.load.client import Endpoint
from disagg.bench.load.conversations import Conversations, Replay
from disagg.bench.load.converse import converse
from disagg.bench.load.outcomes import summarise_turns
from disagg.bench.sim.closed_loop import ClosedLoop
from disagg.bench.sim.policies import POLICIES
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.simulation import Setting
from disagg.protocol.identity import Identity
from disagg.router.scheduling.targets import Targets
from tests.support.cluster import serve, wait_for

HYBRID = "h100-qwen3.5-35b-a3b-fp8"
MOST_SEQUENCES = 16


def live(
    model: str, flags: tuple[str, ...], setting: Setting, trace: Conversations, count: int, seconds: float
) -> dict[str, Any]:
    profile, targets, size = setting.profile, setting.targets, setting.profile.layouts[0].block_size
    sizes = "--num-kv-blocks", profile.capacity_tokens // size, "--max-model-len", profile.max_model_len
    sizes += "--max-num-seqs", MOST_SEQUENCES, "--kv-host-cache-bytes", setting.host_bytes
    routing = "--prefill", 0, "--ttft-target", targets.ttft_s, "--itl-target", targets.itl_s
    with serve(model, "--load-format", "dummy", *flags, *sizes, *routing, dtype=profile.layouts[0].dtype) as cluster:
        blocks = httpx.get(f"http://{cluster.workers()[0]['address']}/info").json()["host_capacity_tokens"] // size
        wait_for(lambda: not blocks or cluster.metrics("decode")["disagg_kv_host_blocks{free}"] > 0.9 * blocks, 120)
        endpoint = Endpoint(cluster.url, "/v1/completions", None, None, token_ids=True, ignore_eos=True, timeout_s=600)
        run = uvloop.run(converse(endpoint, trace, count, seconds, targets.ttft_s, lambda: None))
    return summarise_turns(run.outcomes, run.ideal_tokens, seconds, targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("model", nargs="?", help=f"one of {', '.join(SHAPES)}, or any model. Unset: that of {HYBRID}")
    parser.add_argument("--profile", default=HYBRID, help="the model's, by name or as a file: see benchmarks.profiles")
    parser.add_argument("--conversations", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--max-think-time", type=float, default=1)
    parser.add_argument("--max-model-len", type=int, default=131072)
    parser.add_argument("--targets", type=float, nargs=2, default=(5, 0.04))
    arguments = parser.parse_args()
    count, seconds, longest = arguments.conversations, arguments.seconds, arguments.max_model_len
    model, flags = arguments.model, ()
    if model is None:
        model, flags = save_shape(RECIPES[HYBRID].shape, True, RECIPES[HYBRID].quantization), RECIPES[HYBRID].flags
    elif model in SHAPES:
        model = save_shape(model, True)
    trace = Conversations.select(read_conversations(arguments.trace), longest, arguments.max_think_time)
    tokens = count * fmean(agent.turn.prompt_tokens for agent, _ in Replay(trace, count).openings)
    profile, pool = Profile.load(arguments.profile), max(int(tokens / 4), longest + 16)
    sizes = {"capacity_tokens": pool, "max_num_seqs": MOST_SEQUENCES, "capacity_states": 2 * MOST_SEQUENCES}
    profile = replace(profile, max_model_len=longest, **sizes)
    identity = Identity(model="", weights="", layouts=profile.layouts)
    host_bytes = int(max(2.5 * tokens * identity.token_bytes, 48 * count * identity.state_bytes))
    print(
        f"{count} conversations of {tokens:,.0f} tokens in all, a pool of {pool:,}, {host_bytes / 1e9:.1f} GB of host\n"
    )

    rows = {}
    for name, size in (("With a host tier", host_bytes), ("With no tiers", 0)):
        setting = Setting(profile, Targets(*arguments.targets), host_bytes=size)
        simulated = ClosedLoop(setting, POLICIES["auto"], (0, 1), trace, count, warm_up_s=0).measure(seconds)
        rows[name] = live(model, flags, setting, trace, count, seconds), simulated
    print_header("Worker", "Figure", "Live", "Simulated", "Error")
    for name, (real, ours) in rows.items():
        for figure in ("turns_per_s", "computed_over_ideal"):
            error = f"{ours[figure] / real[figure] - 1:+.0%}" if ours[figure] and real[figure] else "-"
            print_row(name, figure, f"{real[figure] or 0:.2f}", f"{ours[figure] or 0:.2f}", error)
        print_row(
            name, "turns, and errors", f"{real['turns']}, {real['errors']}", f"{ours['turns']}, {ours['errors']}", ""
        )
    with_tier, without = (real["turns_per_s"] for real, _ in rows.values())
    print(f"\nThe host tier gives {with_tier / max(without, 1e-9):.2f} times the turns a second.")


if __name__ == "__main__":
    main()
