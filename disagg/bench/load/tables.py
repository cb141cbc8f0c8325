"""Rows of named cells from JSON or CSV, however a person or a spreadsheet has saved it."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disagg.config.errors import DisaggError

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]\ufeff\x1a]+|(?:#|//|```).*)*")


class BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: dict[str, Any]  # by `plain` name
    decimal_comma: bool = False


def plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def read_rows(path: Path, is_header: Callable[[set[str]], bool]) -> Iterator[Row]:
    """Read a JSON or CSV file's rows. A CSV file has none unless `is_header` accepts one of its first lines."""
    text = re.sub(r"\r\n?", "\n", _read_text(path))
    is_json = text.startswith("{", _skip(text, 0))
    return _json_rows(text) if is_json else _csv_rows(text, is_header)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise DisaggError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise DisaggError(f"{path} is a workbook, an archive or Parquet: save it as CSV or JSON lines")
    if data.startswith(b"version https://git-lfs"):
        raise DisaggError(f"{path} is only a Git LFS pointer: fetch the file with `git lfs pull`")
    return decode_text(data)


def decode_text(data: bytes) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    if encoding != "utf-16" and 0 in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    return data.decode(encoding, errors="replace")  # every cell that is used is ASCII


def _skip(text: str, position: int) -> int:
    found = _BETWEEN_OBJECTS.match(text, position)
    assert found is not None
    return found.end()


def _json_rows(text: str) -> Iterator[Row]:
    """Read a series of JSON objects, whether or not each is on its own line or they are in an array."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (start := _skip(text, end)) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadLine(line, f"this is not whole JSON ({getattr(error, 'msg', 'too large')})") from None
        if not isinstance(value, dict):
            raise BadLine(line, f"expected an object, found {value!r:.40}")
        yield Row(line, {plain(name): cell for name, cell in value.items()})


def _csv_rows(text: str, is_header: Callable[[set[str]], bool]) -> Iterator[Row]:
    lines = text.replace("\0", "").rstrip("\x1a").split("\n")
    for index, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        for delimiter in _DELIMITERS:
            if is_header(set(names := [plain(name) for name in line.split(delimiter)])):
                return _csv_body(lines[index:], index, delimiter, set(names))
    return iter(())


def _csv_body(lines: list[str], skipped: int, delimiter: str, header: set[str]) -> Iterator[Row]:
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)
    try:
        names = [plain(name) for name in next(reader)]
        for cells in reader:
            line, cells = skipped + reader.line_num, [cell.strip() for cell in cells]
            # A repeated header marks where two files were joined.
            if not any(cells) or cells[0].startswith(("#", "```")) or set(map(plain, cells)) == header:
                continue
            if any(cells[len(names) :]):
                raise BadLine(line, f"{len(cells)} cells under {len(names)} names: quote any that holds {delimiter!r}")
            yield Row(line, dict(zip(names, cells, strict=False)), decimal_comma=delimiter == ";")
    except csv.Error as error:
        raise BadLine(skipped + reader.line_num, f"this is not CSV ({error})") from None
