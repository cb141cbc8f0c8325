"""A picture of a benchmark: for each rate, the share of requests within each latency."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from disagg.bench.load.outcomes import GOOD_SHARE, Outcome
from disagg.config.errors import DisaggError
from disagg.router.scheduling.targets import Targets


def check_file_type(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise DisaggError(f"--plot {path}: end the name in .png, .svg or .pdf")


def save_plot(path: Path, runs: dict[str, list[Outcome]], targets: Targets) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    first, between, over_time = figure.subplots(1, 3)
    for name, outcomes in runs.items():
        done = [outcome for outcome in outcomes if not outcome.error]
        for axes, seconds in ((first, [o.ttft_s for o in done]), (between, [o.itl_s for o in done])):
            # These are shares of all that were sent, so a curve with failures stops short of the top.
            shares = [rank / len(outcomes) for rank in range(1, len(done) + 1)]
            axes.step([1e3 * value for value in sorted(seconds)], shares, where="post", label=name)
        over_time.plot([o.due_s for o in done], [1e3 * o.ttft_s for o in done], ".", markersize=3)
    for axes, label, target_s in zip(
        (first, between), ("To the first token", "Mean between tokens"), targets, strict=True
    ):
        axes.set(xlabel=f"{label}, ms", ylabel="Share of requests", ylim=(0, 1.02))
        axes.axvline(1e3 * target_s, color="grey", linestyle="--", label="target")
        axes.axhline(GOOD_SHARE, color="grey", linestyle=":")
    over_time.set(xlabel="Sent at, s", ylabel="To the first token, ms")
    first.legend(loc="lower right")
    try:
        figure.savefig(path)
    except OSError as error:
        raise DisaggError(f"cannot write {path}: {error.strerror}") from None
