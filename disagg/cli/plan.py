"""Running `disagg plan`, and showing what it found."""

import json
import os
from functools import partial
from multiprocessing import get_context
from typing import Any

from rich.console import Console

from disagg.bench.load.outcomes import GOOD_SHARE
from disagg.bench.load.workload import Workload
from disagg.bench.sim.plan import Search
from disagg.bench.sim.simulation import POLICIES, Setting
from disagg.cli.display import left_out, left_out_lines, milliseconds, print_table, showing_progress
from disagg.config.errors import DisaggError
from disagg.launch.process import follow_parent
from disagg.router.scheduling.filters import PATIENCE

_WORTH_IT = 1.05  # a smaller gain is within what another stretch of the trace would change
_SETTLED = 5  # for a cluster to settle, arrivals must last this many times as long as a request stays


def run_plan(
    setting: Setting, workload: Workload, gpus: int, rate: float | None, prefill: int | None, as_json: bool
) -> None:
    workers, spare = divmod(gpus, ranks := setting.profile.tensor_parallel_size)
    if not rate and (spare or workers <= (prefill or 0)):
        advice = f"a multiple of {ranks}, as a worker of this profile has" if spare else "room for a decode worker"
        raise DisaggError(f"--gpus {gpus}" + (f" with --prefill {prefill}" if prefill else "") + f": give {advice}")
    names, found = list(POLICIES) if rate or workers > 1 else ["colocated"], {}
    with (
        get_context("spawn").Pool(min(len(names), os.cpu_count() or 1), follow_parent) as pool,
        showing_progress(f"Simulating {len(workload.arrivals)} requests under each policy", len(names)) as advance,
    ):
        for name, entry in pool.imap_unordered(partial(_search, setting, workload, workers, rate, prefill), names):
            found[name] = entry
            advance()
    policies = {name: found[name] for name in names}
    result = {
        "simulated": True,
        "model": setting.profile.model,
        "device": setting.profile.device,
        "targets": setting.targets._asdict(),
        "requests": len(workload.arrivals),
        "left_out": left_out(workload),
        "policies": policies,
        "notes": [_verdict(policies), *_cautions(policies, setting)],
    }
    print(json.dumps(result, indent=2)) if as_json else _print(result, setting)


def _search(
    setting: Setting, workload: Workload, workers: int, rate: float | None, prefill: int | None, policy: str
) -> tuple[str, dict[str, Any]]:
    search = Search(setting, workload, policy, prefill)
    if (found := search.fewest(rate) if rate else search.goodput(workers)) is None:
        return policy, {"goodput_rps": 0.0, "gpus": None, "prefill": None, "decode": None}
    gpus = (found.prefill + found.decode) * setting.profile.tensor_parallel_size
    sizes = {"gpus": gpus, "prefill": found.prefill, "decode": found.decode}
    return policy, {"goodput_rps": round(found.rate, 3)} | sizes | found.report


def _verdict(policies: dict[str, dict[str, Any]]) -> str:
    worth = {name: entry["goodput_rps"] / (entry["gpus"] or 1) for name, entry in policies.items()}
    if not any(worth.values()):
        return "No policy meets the targets, even under little load: loosen them, or profile a faster worker."
    best = max(worth, key=worth.__getitem__)
    if worth[best] < _WORTH_IT * worth["colocated"]:
        flags = f"--prefill 0 --decode {policies['colocated']['decode']}"
        return f"Disaggregation does not pay on this load: serve with {flags}."
    flags = f"--prefill {policies[best]['prefill']} --decode {policies[best]['decode']}"
    gain = f", {worth[best] / worth['colocated']:.2f} times as much for each GPU" if worth["colocated"] else ""
    return f"Disaggregation pays{gain}: serve with {flags}{'' if best == 'auto' else ' --remote-prefill always'}."


def _cautions(policies: dict[str, dict[str, Any]], setting: Setting) -> list[str]:
    served = [entry for entry in policies.values() if entry["goodput_rps"]]
    longest_wait_s = PATIENCE * setting.targets.ttft_s
    if any(entry["span_s"] < _SETTLED * (entry["mean_request_s"] + longest_wait_s) for entry in served):
        return ["The requests run out before workers and queues fill up, which flatters these rates: raise --limit."]
    return []


def _print(result: dict[str, Any], setting: Setting) -> None:
    def row(entry: dict[str, Any]) -> list[str]:
        if not entry["goodput_rps"]:
            return ["0"]
        sizes = [f"{entry['goodput_rps']:.1f}", *(str(entry[name]) for name in ("gpus", "prefill", "decode"))]
        latencies = [milliseconds(entry[name]["p90"]) for name in ("ttft_s", "mean_itl_s")]
        return [*sizes, f"{entry['remote_share']:.0%}", *latencies]

    ttft_s, itl_s = setting.targets
    console = Console(highlight=False, markup=False)
    console.print(
        f"Simulated: {result['model']} on {result['device']}. {GOOD_SHARE:.0%} of {result['requests']} requests are to "
        f"be within {ttft_s:.3g} s for the first token and {1e3 * itl_s:.3g} ms between tokens."
    )
    header = ["Policy", "Requests/s", "GPUs", "Prefill", "Decode", "Remote", "p90 first, ms", "p90 between, ms"]
    print_table(header, {name: row(entry) for name, entry in result["policies"].items()})
    console.print("\n".join(result["notes"] + left_out_lines(result["left_out"])))
