"""Tenants on a simulated cluster of H100s, of whom the greedy offer ten times what it can serve."""

import argparse

from benchmarks.measure import print_header, print_row
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.simulation import Setting
from disagg.router.scheduling.targets import Targets
from tests.support.contention import Contention, Source

# Mean prompt and output, the targets, the workers of each role, the routers, and the simulated seconds of a run.
CASES = {
    "Chat": (1000, 200, Targets(1.0, 0.05), (1, 2), 1, 60),
    "Chat, colocated": (1000, 200, Targets(1.0, 0.05), (0, 3), 1, 60),
    "Chat, three routers": (1000, 200, Targets(1.0, 0.05), (1, 2), 3, 60),
    "Chat, a tight target": (1000, 200, Targets(1.0, 0.025), (1, 2), 1, 60),
    "Long prompts": (12000, 300, Targets(2.0, 0.05), (1, 2), 1, 400),
    "Long replies": (1000, 1000, Targets(1.0, 0.05), (0, 1), 1, 160),
}


def main(names: list[str]) -> None:
    profile = Profile.load("h100-llama-8b")
    print_header(
        "Load", "Capacity, requests/s", "Light within targets: one queue", "Fair", "Throughput ratio",
        "Share of weight 3 beside weight 1", "Throughput ratio",
    )  # fmt: skip
    for name in names:
        prompt, output, targets, workers, routers, seconds = CASES[name]
        setting = Setting(profile, targets, routers=routers)

        def run(*sources: Source, is_fair: bool = True) -> Contention:
            return Contention(setting, *workers, sources, seconds, is_fair)  # noqa: B023

        flooded = run(Source("greedy", 200_000 / (prompt + output), prompt, output))
        capacity = sum(outcome.last_s > seconds / 4 for outcome in flooded.outcomes) / (0.75 * seconds)
        uneven = Source("greedy", 10 * capacity, prompt, output), Source("light", capacity / 10, prompt, output)
        single, fair = run(*uneven, is_fair=False), run(*uneven)
        both = run(Source("one", 5 * capacity, prompt, output), Source("three", 5 * capacity, prompt, output, 3))
        print_row(
            name, f"{capacity:.1f}", *(f"{each.good_share('light', seconds / 2):.0%}" for each in (single, fair)),
            f"{fair.work_s() / single.work_s():.2f}", f"{both.work_s('three') / both.work_s():.3f}",
            f"{both.work_s() / single.work_s():.2f}",
        )  # fmt: skip


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    main(parser.parse_args().cases)
