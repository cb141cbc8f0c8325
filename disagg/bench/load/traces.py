"""Mooncake's and Azure's traces. Either may come as JSON or as CSV: the columns tell which it is."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dateutil import parser as dates

from disagg.bench.load.tables import BadLine, Row, plain, read_rows
from disagg.bench.load.workload import PREFIX_BLOCK, Arrival
from disagg.config.errors import DisaggError

_MOONCAKE = "timestamp", "input_length", "output_length"  # in milliseconds, and perhaps with hash_ids
_AZURE = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
_EXPECTED = f"{', '.join(_MOONCAKE)} (Mooncake) or {', '.join(_AZURE)} (Azure)"
_MOST_TOKENS = 2**31


def read_trace(path: Path) -> list[Arrival]:
    try:
        if not (rows := list(read_rows(path, lambda names: _columns(names) is not None))):
            raise DisaggError(f"{path} has no requests: expected JSON lines or CSV with {_EXPECTED}")
        if (columns := _columns(set(rows[0].cells))) is None:
            raise BadLine(rows[0].line, f"expected {_EXPECTED}")
        if columns == _MOONCAKE:
            times = [_number(row, columns[0]) / 1e3 for row in rows]
        else:
            times = _moments(rows, columns[0])
        arrivals = []
        for row, at_s in zip(rows, times, strict=True):
            prompt = _count(row, columns[1])
            arrivals.append(Arrival(at_s, prompt, _count(row, columns[2]), _prefix_ids(row, prompt)))
    except BadLine as bad:
        raise DisaggError(f"{path}, line {bad.line}: {bad.cause}") from None
    return arrivals


def _columns(names: set[str]) -> tuple[str, ...] | None:
    """The columns of the trace format that has these names. Two of three suffice, so an error can name the third."""
    return next((columns for columns in (_MOONCAKE, _AZURE) if len(names & set(map(plain, columns))) >= 2), None)


def _cell(row: Row, name: str) -> Any:
    if (cell := row.cells.get(plain(name))) in (None, ""):
        raise BadLine(row.line, f"{name} is missing")
    return cell


def _number(row: Row, name: str) -> float:
    cell, (group, point) = _cell(row, name), ".," if row.decimal_comma else ",."
    text = str(cell).strip()
    if re.fullmatch(rf"[1-9]\d{{0,2}}([{group}'\s]\d{{3}})+([{point}]\d*)?", text):
        text = re.sub(rf"[{group}'\s]", "", text)
    with suppress(ValueError):
        if 0 <= (number := float(text.replace(point, "."))) < math.inf:
            return number
    raise BadLine(row.line, f"{name} is {cell!r:.40}, not a number of at least 0")


def _count(row: Row, name: str) -> int:
    if not (number := _number(row, name)).is_integer() or number >= _MOST_TOKENS:
        raise BadLine(row.line, f"{name} is {_cell(row, name)!r}, not a count of tokens: write it in digits alone")
    return int(number)


def _prefix_ids(row: Row, prompt_tokens: int) -> tuple[int, ...]:
    if not (cell := row.cells.get("hashids")):
        return ()
    try:
        words = re.findall(r"[^\s,;\[\]]+", cell) if isinstance(cell, str) else cell
        ids = tuple(int(str(word).removesuffix(".0")) for word in words)
    except (TypeError, ValueError):
        raise BadLine(row.line, f"hash_ids is {cell!r:.40}, not a list of integers") from None
    if len(ids) > prompt_tokens // PREFIX_BLOCK + 1:
        raise BadLine(
            row.line, f"{len(ids)} hash_ids for {prompt_tokens} tokens, but each must stand for {PREFIX_BLOCK}"
        )
    return ids


def _moments(rows: list[Row], name: str) -> list[float]:
    """Each row's time, in seconds since the first row's.

    Day and month may come in either order, provided that only one order fits or that both give the same gaps.
    """
    readings = [[_moment(row, name, day_first) for row in rows] for day_first in (False, True)]
    gaps = [[(moment - moments[0]).total_seconds() for moment in moments] for moments in readings]
    forced = [a for a, b in zip(*readings, strict=True) if a == b and a.day > 12]
    differing = [row for row, a, b in zip(rows, *gaps, strict=True) if a != b]
    if differing and not forced:
        cell = _cell(differing[0], name)
        raise BadLine(differing[0].line, f"{name} {cell!r} may have its day or its month first: write YYYY-MM-DD")
    # A day past 12 can be read only one way. The order that agrees with it is the one that gives the shortest trace.
    return min(gaps, key=lambda seconds: max(seconds) - min(seconds))


def _moment(row: Row, name: str, day_first: bool) -> datetime:
    text = str(_cell(row, name)).strip()
    if not re.search(r"\d[-/. ,]+\w.*\d:\d\d:\d\d", text):
        raise BadLine(
            row.line, f"{name} is {text!r:.40}, not a date and a time with seconds, as 2023-11-16 18:15:46.68"
        )
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            moment = dates.parse(text, dayfirst=day_first and not text[:4].isdigit())
        except (ValueError, OverflowError):
            raise BadLine(row.line, f"{name} is {text!r:.40}, which is no date") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
