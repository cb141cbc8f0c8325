"""Running `disagg plan`, and showing what it found."""

import json
import os
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from typing import Any

from rich.console import Console

from disagg.bench.load.conversations import Conversations
from disagg.bench.load.outcomes import GOOD_SHARE
from disagg.bench.load.workload import Workload
from disagg.bench.sim.capacity import CONVERSATION_POLICIES, CapacitySearch
from disagg.bench.sim.plan import Search
from disagg.bench.sim.policies import POLICIES
from disagg.bench.sim.simulation import Setting
from disagg.cli.display import left_out, left_out_lines, milliseconds, print_table, showing_progress, times
from disagg.config.errors import DisaggError
from disagg.launch.process import follow_parent
from disagg.router.scheduling.inputs import PATIENCE

_WORTH_IT = 1.05  # a smaller gain is within what another stretch of the trace would change
_SETTLED = 5  # for a cluster to settle, arrivals must last this many times as long as a request stays
_LEAST_CONVERSATIONS, _LEAST_TURNS = 20, 500
_HOPELESS = "No policy meets the targets, even under little load: loosen them, or profile a faster worker."

_Entry = dict[str, Any]  # what was found for one policy


def run_plan(
    setting: Setting, workload: Workload, gpus: int, rate: float | None, prefill: int | None, as_json: bool
) -> None:
    workers = gpus // setting.profile.tensor_parallel_size if rate else _count_workers(setting, gpus, prefill)
    names = list(POLICIES) if rate or workers > 1 else ["colocated"]
    search = partial(_search, setting, workload, workers, rate, prefill)
    policies = _for_each(names, search, f"Simulating {len(workload.arrivals)} requests under each policy")
    result = {
        "simulated": True,
        "model": setting.profile.model,
        "device": setting.profile.device,
        "targets": setting.targets._asdict(),
        "requests": len(workload.arrivals),
        "left_out": left_out(workload),
        "policies": policies,
        "notes": _cautions(policies, setting) or [_verdict(policies)],
    }
    print(json.dumps(result, indent=2)) if as_json else _print(result, setting)


def plan_conversations(setting: Setting, trace: Conversations, gpus: int, prefill: int | None, as_json: bool) -> None:
    search = partial(_search_conversations, setting, trace, _count_workers(setting, gpus, prefill), prefill)
    title = f"Replaying {len(trace.conversations)} conversations under each policy"
    policies = _for_each(list(CONVERSATION_POLICIES), search, title)
    result = {
        "simulated": True,
        "model": setting.profile.model,
        "device": setting.profile.device,
        "targets": setting.targets._asdict(),
        "turns": len(trace.turns),
        "left_out": left_out(trace),
        "policies": policies,
        "notes": [_conversations_verdict(policies["auto"], trace, setting)],
    }
    print(json.dumps(result, indent=2)) if as_json else _print_conversations(result, setting)


def _count_workers(setting: Setting, gpus: int, prefill: int | None) -> int:
    workers, spare = divmod(gpus, ranks := setting.profile.tensor_parallel_size)
    if spare or workers <= (prefill or 0):
        advice = f"a multiple of {ranks}, as a worker of this profile has" if spare else "room for a decode worker"
        raise DisaggError(f"--gpus {gpus}" + (f" with --prefill {prefill}" if prefill else "") + f": give {advice}")
    return workers


def _for_each(names: list[str], search: Callable[[str], tuple[str, _Entry]], title: str) -> dict[str, _Entry]:
    """Search for each policy in a process of its own."""
    found = {}
    with (
        get_context("spawn").Pool(min(len(names), os.cpu_count() or 1), follow_parent) as pool,
        showing_progress(title, len(names)) as advance,
    ):
        for name, entry in pool.imap_unordered(search, names):
            found[name] = entry
            advance()
    return {name: found[name] for name in names}


def _search_conversations(
    setting: Setting, trace: Conversations, workers: int, prefill: int | None, policy: str
) -> tuple[str, _Entry]:
    if (found := CapacitySearch(setting, trace, policy, workers, prefill).most()) is None:
        return policy, {"conversations": 0, "prefill": None, "decode": None, "computed_over_ideal": None}
    return policy, found.describe(workers)


def _conversations_verdict(auto: _Entry, trace: Conversations, setting: Setting) -> str:
    if len(trace.conversations) < _LEAST_CONVERSATIONS or len(trace.turns) < _LEAST_TURNS:
        least = f"{_LEAST_CONVERSATIONS} conversations and {_LEAST_TURNS} turns"
        return f"No verdict, as so few conversations are no sample of a load: give a trace of at least {least}."
    if not auto["conversations"]:
        return _HOPELESS
    flags = f"--prefill {auto['prefill']} --decode {auto['decode']}"
    advice = "" if setting.host_bytes else " This is without a host tier: pass --kv-host-cache-bytes to plan with one."
    return f"For {auto['conversations']} conversations at once, serve with {flags}.{advice}"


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
        return _HOPELESS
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
        cause = "the requests run out before workers and queues fill up, which flatters these rates"
        return [f"No verdict, as {cause}: raise --limit, or give a longer trace."]
    return []


def _print(result: dict[str, Any], setting: Setting) -> None:
    def row(entry: dict[str, Any]) -> list[str]:
        if not entry["goodput_rps"]:
            return ["0"]
        sizes = [f"{entry['goodput_rps']:.1f}", *(str(entry[name]) for name in ("gpus", "prefill", "decode"))]
        latencies = [milliseconds(entry[name]["p90"]) for name in ("ttft_s", "mean_itl_s")]
        return [*sizes, f"{entry['remote_share']:.0%}", *latencies]

    header = ["Policy", "Requests/s", "GPUs", "Prefill", "Decode", "Remote", "p90 first, ms", "p90 between, ms"]
    _print_policies(result, setting, f"{result['requests']} requests", header, row)


def _print_conversations(result: dict[str, Any], setting: Setting) -> None:
    def row(entry: _Entry) -> list[str]:
        if not entry["conversations"]:
            return ["0"]
        sizes = [str(entry[name]) for name in ("conversations", "prefill", "decode")]
        latencies = [milliseconds(entry[name]["p90"]) for name in ("ttft_s", "mean_itl_s")]
        return [*sizes, f"{entry['turns_per_s']:.2f}", times(entry["computed_over_ideal"]), *latencies]

    header = ["Policy", "Conversations", "Prefill", "Decode", "Turns/s", "Computed over ideal"]
    _print_policies(result, setting, "turns", [*header, "p90 first, ms", "p90 between, ms"], row)


def _print_policies(
    result: dict[str, Any], setting: Setting, subject: str, header: list[str], row: Callable[[_Entry], list[str]]
) -> None:
    ttft_s, itl_s = setting.targets
    console = Console(highlight=False, markup=False)
    console.print(
        f"Simulated: {result['model']} on {result['device']}. {GOOD_SHARE:.0%} of {subject} are to "
        f"be within {ttft_s:.3g} s for the first token and {1e3 * itl_s:.3g} ms between tokens."
    )
    print_table(header, {name: row(entry) for name, entry in result["policies"].items()})
    console.print("\n".join(result["notes"] + left_out_lines(result["left_out"])))
