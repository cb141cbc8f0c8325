"""Reading JSON as models write it.

Valid JSON is passed on unchanged. Slips that have only one meaning are mended: single quotes, Python's constants, a
trailing comma, and a raw line break in a string. Nothing is ever added to close a value.
"""

import json
import re
from contextlib import suppress
from typing import Any

from disagg.text.reader import Reader, Reading, Sink

_ORDINARY, _SCALAR = re.compile(r"""[^"'\\]*"""), re.compile(r"[\w.+-]*")
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def dump(value: Any) -> str:
    return _without_surrogates(json.dumps(value, ensure_ascii=False))


def read_value(reader: Reader, sink: Sink) -> Reading[bool]:
    """Pass on one value, and return whether it was closed. An open one ends where a tag or a fence begins."""
    depth = 0
    yield from reader.space()
    while (character := (yield from reader.peek())) and character not in ("<`" if depth else "<`,]}"):
        if character in "\"'":
            if not (yield from _read_string(reader, sink)):
                break
        elif character == ",":
            comma, gap = reader.take(1), (yield from reader.space())
            sink(gap if (yield from reader.sees("}", "]")) else comma + gap)
        elif scalar := (yield from reader.run(_SCALAR)):
            sink(PYTHON_CONSTANTS.get(scalar, scalar))
        else:
            depth += (character in "{[") - (character in "}]")
            sink(reader.take(1))
        if not depth:
            return True
    return False


def read_text(reader: Reader) -> Reading[str | None]:
    """Read a string and decode it, or return None if something else follows."""
    fragments: list[str] = []
    yield from reader.space()
    if (yield from reader.sees('"', "'")) and (yield from _read_string(reader, fragments.append)):
        with suppress(ValueError):
            return _without_surrogates(json.loads("".join(fragments)))
    return None


def mended(text: str) -> str:
    """A whole text with its slips mended, or the text as it is if it is not one value."""
    reader, fragments = Reader(), list[str]()
    reader.feed(text, last=True)
    next(read_value(reader, fragments.append), None)
    return text if text[reader.position :].strip() else "".join(fragments)


def _read_string(reader: Reader, sink: Sink) -> Reading[bool]:
    quote = reader.take(1)
    sink('"')
    while True:
        yield from reader.stream(_ORDINARY, lambda text: sink(text.translate(_CONTROLS)))
        if (character := reader.take(1)) == "\\":
            yield from reader.peek()
            escaped = reader.take(1)
            sink(escaped if escaped == "'" else character + escaped)
        elif character and character != quote:
            sink(dump(character)[1:-1])
        else:
            sink('"' if character else "")
            return bool(character)


def _without_surrogates(text: str) -> str:
    """Replace any half of a surrogate pair, which a JSON escape can name but UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
