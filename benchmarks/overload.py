"""A simulated cluster below and above its most conversations: `python -m benchmarks.overload TRACE PROFILE MOST`.

`MOST` is what `disagg plan` found for `auto` with the same settings.
"""

import argparse
from pathlib import Path

from benchmarks.measure import print_header, print_row
from disagg.bench.load.agents import read_conversations
from disagg.bench.load.conversations import Conversations
from disagg.bench.sim.closed_loop import ClosedLoop
from disagg.bench.sim.policies import POLICIES
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.simulation import Setting
from disagg.router.scheduling.targets import Targets

WORKERS, HOST_BYTES, TARGETS, MAX_THINK_S = 8, 200 * 10**9, Targets(5, 0.04), 300
LOADS = 0.8, 1.0, 2.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("profile", help="by name or as a file")
    parser.add_argument("most", type=int)
    parser.add_argument("--prefill", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=600, help="that are measured, after the warm-up")
    arguments = parser.parse_args()
    setting = Setting(profile := Profile.load(arguments.profile), TARGETS, host_bytes=HOST_BYTES)
    trace = Conversations.select(read_conversations(arguments.trace), profile.max_model_len, MAX_THINK_S)
    split = arguments.prefill, WORKERS - arguments.prefill
    print_header("Load", "Conversations", "Turns/s", "Within targets", "Computed over ideal", "Waiting at the end")
    for load in LOADS:
        count = round(load * arguments.most)
        report = ClosedLoop(setting, POLICIES["auto"], split, trace, count).measure(arguments.seconds)
        figures = f"{report['turns_per_s']:.2f}", f"{report['good_share']:.0%}", f"{report['computed_over_ideal']:.2f}"
        print_row(f"{load:.0%}", str(count), *figures, str(report["waiting"]))


if __name__ == "__main__":
    main()
