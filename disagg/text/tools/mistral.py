"""Mistral's formats. Older models write one list, and newer ones each call by itself, with or without an id.

[TOOL_CALLS][{"name": "look", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]look[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
"""

from dataclasses import replace
from hashlib import sha256

from disagg.text.calls import CallFormat, Calls, Spelling
from disagg.text.reader import Reader, Reading
from disagg.text.tools.json_calls import BARE_STARTS, read_arguments, read_name, read_objects

_MARKERS = _CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9


def _read(reader: Reader, calls: Calls) -> Reading[bool]:
    is_tagged = bool((yield from reader.accept(_CALLS)))
    if not (name := (yield from read_name(reader))):
        return (yield from read_objects(reader, calls, is_tagged))
    if (yield from reader.word(_ID)):
        yield from read_name(reader)
    yield from reader.word(_ARGUMENTS)
    return (yield from read_arguments(reader, calls, name))


def _call_id(name: str, index: int, given: str) -> str:
    """The templates refuse any id but nine letters and digits."""
    if len(given) == _ID_LENGTH and given.isascii() and given.isalnum():
        return given
    return sha256(f"{index} {given}".encode(errors="replace")).hexdigest()[:_ID_LENGTH]


NAMED = CallFormat(
    parsers=("mistral",),
    is_used_by=lambda template: _CALLS in template and _ARGUMENTS in template,
    read=_read,
    trigger=_CALLS,
    sloppy_starts=BARE_STARTS,
    markers=_MARKERS,
    spelling=Spelling(_CALLS, _ARGUMENTS, ""),
    call_id=_call_id,
)
LISTED = replace(
    NAMED,
    is_used_by=lambda template: _CALLS in template,
    spelling=Spelling('{"name": "', '", "arguments": ', "}", between=", ", opening=_CALLS + "[", closing="]"),
)
