"""The simulator beside a live worker, on the same requests: `python -m benchmarks.simulator MODEL PROFILE`."""

import argparse

import uvloop

from benchmarks.measure import print_header, print_row
from benchmarks.shapes import SHAPES, save_shape
from disagg.bench.load.client import Endpoint, send_all
from disagg.bench.load.outcomes import summarise
from disagg.bench.load.workload import Workload, synthetic
from disagg.bench.sim.profile import Profile
from disagg.bench.sim.simulation import Setting, simulate
from disagg.router.scheduling.targets import Targets
from tests.support.cluster import serve

LOADS = {"light": 0.2, "heavy": 0.8}  # the share of the device's time that prompts and contexts alone would take


def compare(url: str, setting: Setting, lengths: tuple[int, int], seconds: float) -> None:
    step, (prompt, output) = setting.profile.step_time, lengths
    request_s = step.compute_seconds(0, prompt) + output * (step.token_s + step.context_s * prompt)
    endpoint = Endpoint(url, "/v1/completions", None, None, token_ids=True, ignore_eos=True, timeout_s=120)
    print_header("Load", "Latency", "Live, ms", "Simulated, ms", "Error")
    for name, share in LOADS.items():
        rate = share / request_s
        arrivals = Workload(synthetic(round(rate * seconds), prompt, output, 0.9)).at_rate(rate)
        simulation = simulate(setting, "colocated", 0, 1, arrivals)
        simulation.run()
        live = summarise(uvloop.run(send_all(endpoint, arrivals, lambda _: None)).outcomes, setting.targets)
        simulated = summarise(simulation.outcomes, setting.targets)
        assert not live["errors"], live["errors"]
        for latency in ("ttft_s", "mean_itl_s"):
            for rank in ("p50", "p90"):
                real, ours = live[latency][rank], simulated[latency][rank]
                times = f"{real * 1e3:.1f}", f"{ours * 1e3:.1f}", f"{ours / real - 1:+.1%}"
                print_row(f"{name}, {rate:.1f} requests/s", f"{latency[:-2]} {rank}", *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"one of {', '.join(SHAPES)}, or any model")
    parser.add_argument("profile")
    parser.add_argument("--lengths", type=int, nargs=2, default=(1200, 200), help="the mean prompt and output")
    parser.add_argument("--itl-target", type=float, default=0.025)
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    model = save_shape(arguments.model, with_tokenizer=True) if arguments.model in SHAPES else arguments.model
    setting = Setting(Profile.load(arguments.profile), Targets(20 * arguments.itl_target, arguments.itl_target))
    flags = "--ttft-target", setting.targets.ttft_s, "--itl-target", setting.targets.itl_s, "--prefill", 0
    with serve(model, *flags, "--load-format", "dummy", dtype=setting.profile.layouts[0].dtype) as cluster:
        compare(cluster.url, setting, arguments.lengths, arguments.seconds)


if __name__ == "__main__":
    main()
