"""Tables on standard output, and progress on standard error."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table

from disagg.bench.load.conversations import Conversations
from disagg.bench.load.workload import Workload

_PLAIN_PROGRESS_S = 10.0
# Control characters but tab and newline, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the control characters in text from a model or a server, so that it cannot command the terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def plain_console(stderr: bool = False) -> Console:
    """A console that interprets no markup, and wraps no lines when it writes to a pipe or a file."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


@contextmanager
def showing_progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a progress bar, and yield the function that advances it. A log gets an occasional line instead."""
    console, said_at = Console(stderr=True, highlight=False), time.monotonic()
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console.print(title)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)

        def advance() -> None:
            nonlocal said_at
            bar.advance(task)
            if bar.disable and time.monotonic() - said_at > _PLAIN_PROGRESS_S:
                said_at = time.monotonic()
                console.print(f"{bar.tasks[0].completed:.0f} of {total} done")

        yield advance


def print_table(header: list[str], rows: dict[str, list[str]]) -> None:
    table = Table(header[0], *(Column(name, justify="right") for name in header[1:]), box=box.SIMPLE_HEAD)
    for name, cells in rows.items():
        table.add_row(name, *cells)
    plain_console().print(table)


def milliseconds(*seconds: float | None) -> str:
    return " / ".join("-" if value is None else f"{1e3 * value:,.{1 if value < 0.1 else 0}f}" for value in seconds)


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def left_out(workload: Workload | Conversations) -> dict[str, int]:
    return {"too_long": workload.too_long, "empty": workload.empty}


def left_out_lines(counts: dict[str, int]) -> list[str]:
    return [f"Left out as {cause.replace('_', ' ')}: {count}" for cause, count in counts.items() if count]
