"""Policies on 8 simulated H100s: `python -m benchmarks.routing TABLE MOONCAKE.jsonl AZURE.csv`."""

import argparse
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.measure import print_header, print_row
from disagg.bench.load.traces import read_trace
from disagg.bench.load.workload import Arrival, Workload
from disagg.bench.sim.plan import Search
from disagg.bench.sim.policies import POLICIES
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.simulation import Setting, simulate
from disagg.router.scheduling.targets import Targets

GPUS, PROFILE = 8, Profile.load("h100-llama-8b")
TTFT_S = {"Mooncake": 2.0, "Azure": 0.5, "Bursts": 1.0}
# By trace and inter-token target: the prefill workers of `auto` and of `static`. `disagg plan` searches for these.
SPLITS = {
    ("Azure", 0.015): (3, 4), ("Azure", 0.025): (3, 5), ("Azure", 0.05): (2, 5),
    ("Bursts", 0.015): (1, 6), ("Bursts", 0.025): (1, 6), ("Bursts", 0.05): (1, 6),
    ("Mooncake", 0.015): (1, 4), ("Mooncake", 0.025): (2, 4), ("Mooncake", 0.05): (1, 4),
}  # fmt: skip


def bursts(count: int) -> Workload:
    """Bursts of 5 to 40 prompts of about 2,000 tokens, with replies of about a dozen."""
    rng, arrivals, at_s = random.Random(0), [], 0.0
    while len(arrivals) < count:
        at_s += rng.expovariate(1)
        for _ in range(rng.randint(5, 40)):
            arrivals.append(Arrival(at_s + rng.random() / 10, rng.randint(1000, 3000), rng.randint(6, 18)))
    return Workload.select(arrivals, count, None)


def compare(traces: dict[str, Workload], splits: dict[tuple[str, float], tuple[int, int]]) -> None:
    print_header(
        "Trace", "Between tokens", "auto", "static", "colocated", "auto over the better", "auto's remote share"
    )
    for (name, itl_s), split in splits.items():
        setting, prefills = Setting(PROFILE, Targets(TTFT_S[name], itl_s)), (*split, 0)
        policies = zip(("auto", "static", "colocated"), prefills, strict=True)
        found = [Search(setting, traces[name], *policy).goodput(GPUS) for policy in policies]
        rates = [each.rate if each else 0.0 for each in found]
        cells = [f"{rate:.1f} ({prefill})" for rate, prefill in zip(rates, prefills, strict=True)]
        ratio, remote = rates[0] / max(rates[1:]), found[0].report["remote_share"]
        print_row(name, f"{itl_s * 1e3:.0f} ms", *cells, f"{ratio:.2f}", f"{remote:.0%}")


def goodput(traces: dict[str, Workload]) -> None:
    compare(traces, SPLITS)


def uncut(traces: dict[str, Workload]) -> None:
    """More bursts and all of Azure's requests, on the splits that are best for their starts."""
    compare(traces | {"Bursts": bursts(6000)}, {row: SPLITS[row] for row in (("Bursts", 0.015), ("Azure", 0.025))})


def shift(traces: dict[str, Workload]) -> None:
    """Azure's load and then Mooncake's, on 4 + 4 workers."""
    before, after = traces["Azure"].at_rate(130), traces["Mooncake"].at_rate(16)
    arrivals = before + [replace(arrival, at_s=arrival.at_s + before[-1].at_s) for arrival in after]
    setting = Setting(PROFILE, Targets(2.0, 0.025))
    print_header("Policy", "Within targets, Azure", "Then Mooncake", "Remote share")
    for policy in POLICIES:
        prefill = 0 if policy == "colocated" else GPUS // 2
        (simulation := simulate(setting, policy, prefill, GPUS - prefill, arrivals)).run()
        good = [outcome.meets(setting.targets) for outcome in simulation.outcomes]
        shares = fmean(good[: len(before)]), fmean(good[len(before) :]), simulation.remote_prefills / len(good)
        print_row(policy, *(f"{share:.0%}" for share in shares))


def main() -> None:
    tables = {"goodput": goodput, "uncut": uncut, "shift": shift}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("traces", nargs=2, type=Path)
    arguments = parser.parse_args()
    limits = (1500, {"shift": 5000, "uncut": None}.get(arguments.table, 1500))
    traces = zip(("Mooncake", "Azure"), arguments.traces, limits, strict=True)
    read = {name: Workload.select(read_trace(path), limit, 32768) for name, path, limit in traces}
    tables[arguments.table](read | {"Bursts": bursts(1500)})


if __name__ == "__main__":
    main()
