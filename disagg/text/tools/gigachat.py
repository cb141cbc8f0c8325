"""GigaChat's formats, in which Hermes's JSON follows a marker (3.1) or is a turn of its own (3)."""

from dataclasses import replace

from disagg.text.calls import CallFormat, Calls, Spelling
from disagg.text.reader import Reader, Reading
from disagg.text.tools.json_calls import BARE_STARTS, read_objects

_MARKERS = _CALL, _END_TURN, _END_ROLE = "<|function_call|>", "<|message_sep|>\n\n", "<|role_sep|>\n"
_ROLE = "function call"


def _read(reader: Reader, calls: Calls) -> Reading[bool]:
    if (yield from reader.accept(_END_TURN)) and not (yield from reader.peek()):
        return True  # the marker only ends the reply
    is_tagged = bool((yield from reader.accept(_CALL, _ROLE + _END_ROLE)))
    return (yield from read_objects(reader, calls, is_tagged))


INLINE = CallFormat(
    parsers=("gigachat3",),
    is_used_by=lambda template: _CALL in template and _END_ROLE.strip() in template,
    read=_read,
    trigger=_CALL,
    sloppy_starts=(_END_TURN, *BARE_STARTS),
    markers=_MARKERS,
    spelling=Spelling(_CALL + '{"name": "', '", "arguments": ', "}"),
)
OWN_TURN = replace(
    INLINE,
    is_used_by=lambda template: _ROLE in template and _END_ROLE.strip() in template,
    trigger=_END_TURN,
    sloppy_starts=(_ROLE + _END_ROLE, *BARE_STARTS),
    spelling=Spelling(_END_TURN + _ROLE + _END_ROLE + '{"name": "', '", "arguments": ', "}"),
)
