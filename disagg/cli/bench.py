"""Running `disagg bench`, and showing what it found."""

import json
import math
from pathlib import Path
from typing import Any

import uvloop
from rich.console import Console

from disagg.bench.load.client import Endpoint, Run, send_all
from disagg.bench.load.conversations import Conversations
from disagg.bench.load.converse import converse
from disagg.bench.load.outcomes import GOOD_SHARE, PERCENTILES, percentiles, summarise, summarise_turns
from disagg.bench.load.workload import Arrival, Workload
from disagg.cli.display import left_out, left_out_lines, milliseconds, print_table, showing_progress, times
from disagg.config.errors import DisaggError
from disagg.launch.process import raise_file_limit
from disagg.router.scheduling.targets import Targets

_MOST_ERRORS_SHOWN = 3


def run_bench(
    endpoint: Endpoint, workload: Workload, rates: list[float], targets: Targets, as_json: bool, plot: Path | None
) -> None:
    if plot:
        from disagg.bench.load.plot import check_file_type, save_plot

        check_file_type(plot)
    raise_file_limit()
    runs: dict[float, Run] = {}
    try:
        for rate in dict.fromkeys(rates or [workload.rate or 1.0]):
            runs[rate] = _run(endpoint, workload.at_rate(rate), rate)
    except KeyboardInterrupt:  # the rates that were finished are still worth showing
        if not runs:
            raise
    summaries = [_summarise(rate, run, targets) for rate, run in runs.items()]
    result = {
        "targets": targets._asdict(),
        "left_out": left_out(workload),
        "goodput_rps": max((s["rate_rps"] for s in summaries if s["good_share"] >= GOOD_SHARE), default=0.0),
        "runs": summaries,
        "notes": [note for summary in summaries for note in _notes(summary, workload)],
    }
    print(json.dumps(result, indent=2)) if as_json else _print(result, targets)
    if plot:
        save_plot(plot, {f"{rate:.3g} requests/s": run.outcomes for rate, run in runs.items()}, targets)
    if not any(summary["throughput_rps"] for summary in summaries):
        raise DisaggError(f"every request failed, the first with {next(iter(summaries[0]['errors']))}")


def run_conversations(
    endpoint: Endpoint,
    trace: Conversations,
    at_once: int,
    seconds: float,
    targets: Targets,
    as_json: bool,
    plot: Path | None,
) -> None:
    if plot:
        from disagg.bench.load.plot import check_file_type, save_plot

        check_file_type(plot)
    raise_file_limit()
    title = f"Opening {at_once} conversations, and then keeping them going for {seconds:g} s"
    with showing_progress(title, at_once + math.ceil(seconds)) as advance:
        run = uvloop.run(converse(endpoint, trace, at_once, seconds, targets.ttft_s, advance))
    summary = summarise_turns(run.outcomes, run.ideal_tokens, seconds, targets)
    summary |= {"itl_s": percentiles(run.gaps_s), "most_lag_s": run.most_lag_s}
    notes = _failures(summary)
    if summary["prompt_tokens"] and summary["computed_tokens"] is None:
        notes.append("the server's usage has no cached_tokens, so what it computed is unknown")
    result = {"targets": targets._asdict(), "left_out": left_out(trace), "conversations": at_once} | summary
    result["notes"] = [f"With {at_once} conversations, {note}" for note in notes]
    print(json.dumps(result, indent=2)) if as_json else _print_turns(result)
    if plot:
        save_plot(plot, {f"{at_once} conversations": run.outcomes}, targets)
    if summary["errors"] and not summary["prompt_tokens"]:
        raise DisaggError(f"every turn failed, the first with {next(iter(summary['errors']))}")


def _run(endpoint: Endpoint, arrivals: list[Arrival], rate: float) -> Run:
    title = f"{len(arrivals)} requests at {rate:.3g} a second, over {arrivals[-1].at_s:.0f} s"
    with showing_progress(title, len(arrivals)) as advance:
        return uvloop.run(send_all(endpoint, arrivals, lambda _: advance()))


def _summarise(rate: float, run: Run, targets: Targets) -> dict[str, Any]:
    gaps = {"itl_s": percentiles(run.gaps_s), "most_lag_s": run.most_lag_s}
    return {"rate_rps": rate} | summarise(run.outcomes, targets) | gaps


def _failures(summary: dict[str, Any]) -> list[str]:
    errors = sorted(summary["errors"].items(), key=lambda pair: -pair[1])
    notes = [f"{count} failed with {error}" for error, count in errors[:_MOST_ERRORS_SHOWN]]
    if summary["most_lag_s"] > 0.1:
        notes.append(f"requests left up to {summary['most_lag_s']:.1f} s late, which counts in their latency")
    return notes


def _notes(summary: dict[str, Any], workload: Workload) -> list[str]:
    notes, errors = _failures(summary), summary["errors"]
    for kind, advice in (("prompt", ": try --token-ids"), ("output", "")):
        asked = sum(getattr(arrival, f"{kind}_tokens") for arrival in workload.arrivals)
        if not errors and abs((share := summary[f"{kind}_tokens"] / asked) - 1) > 0.1:
            notes.append(f"the server counted {share:.2f} times the {kind} tokens that were meant{advice}")
    return [f"At {summary['rate_rps']:.3g} requests/s, {note}" for note in notes]


def _print(result: dict[str, Any], targets: Targets) -> None:
    runs, ranks = result["runs"], " / ".join(f"p{rank}" for rank in PERCENTILES)
    rows = {
        "Finished": [f"{run['requests'] - sum(run['errors'].values())} of {run['requests']}" for run in runs],
        f"First token, ms, {ranks}": [milliseconds(*run["ttft_s"].values()) for run in runs],
        "Between tokens, ms": [milliseconds(*run["itl_s"].values()) for run in runs],
        "A reply's mean of that, ms": [milliseconds(*run["mean_itl_s"].values()) for run in runs],
        "Output tokens/s": [f"{run['output_tokens_per_s']:,.0f}" for run in runs],
        "Requests/s finished": [f"{run['throughput_rps']:.2f}" for run in runs],
        "Requests/s within targets": [f"{run['good_rps']:.2f} ({run['good_share']:.0%})" for run in runs],
    }
    print_table(["Requests/s sent", *(f"{run['rate_rps']:.3g}" for run in runs)], rows)
    within = f"{GOOD_SHARE:.0%} were within {targets.ttft_s:g} s and {1e3 * targets.itl_s:g} ms"
    goodput = (
        f"{result['goodput_rps']:.3g} requests/s, the highest rate tried" if result["goodput_rps"] else "no rate tried"
    )
    lines = [f"Goodput: {goodput} at which {within}.", *result["notes"], *left_out_lines(result["left_out"])]
    Console(highlight=False, markup=False).print("\n".join(lines))


def _print_turns(result: dict[str, Any]) -> None:
    ranks = " / ".join(f"p{rank}" for rank in PERCENTILES)
    rows = {
        "Turns finished": f"{result['turns'] - sum(result['errors'].values())} of {result['turns']}",
        "Turns/s finished": f"{result['turns_per_s']:.2f}",
        "Turns within targets": f"{result['good_share']:.0%}",
        f"First token, ms, {ranks}": milliseconds(*result["ttft_s"].values()),
        "Between tokens, ms": milliseconds(*result["itl_s"].values()),
        "A reply's mean of that, ms": milliseconds(*result["mean_itl_s"].values()),
        "Computed over ideal": times(result["computed_over_ideal"]),
        **{f"Prompt tokens from: {tier}": f"{share:.0%}" for tier, share in result["cached_share_by_tier"].items()},
    }
    print_table(["Conversations", str(result["conversations"])], {name: [cell] for name, cell in rows.items()})
    Console(highlight=False, markup=False).print("\n".join([*result["notes"], *left_out_lines(result["left_out"])]))
