"""The formats of DeepSeek-V3 and R1, and of V3.1. Each call lies between markers, within a pair for all of them.

V3 has the word `function` before a separator, and then the name and fenced JSON. V3.1 has the name before the
separator, and then JSON.
"""

from dataclasses import replace

from disagg.text.calls import CallFormat, Calls, Spelling
from disagg.text.reader import Reader, Reading
from disagg.text.tools.json_calls import BARE_STARTS, read_arguments, read_name, read_objects

_MARKERS = _CALLS, _CALL, _SEPARATOR, _END_CALL, _END_CALLS = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>"
    for name in ("calls\u2581begin", "call\u2581begin", "sep", "call\u2581end", "calls\u2581end")
)


def _read(reader: Reader, calls: Calls) -> Reading[bool]:
    if (yield from reader.sees(*BARE_STARTS)):
        return (yield from read_objects(reader, calls, is_tagged=False))
    before = calls.count
    yield from reader.accept(_CALLS)
    while not calls.is_open and (yield from reader.attempt(_read_call(reader, calls))):
        pass
    yield from reader.skip(_END_CALLS)
    return calls.count > before


def _read_call(reader: Reader, calls: Calls) -> Reading[bool]:
    if not (yield from reader.word(_CALL)):
        return False
    name = yield from read_name(reader)
    if not (yield from reader.word(_SEPARATOR)):
        return False
    if name == "function":
        name = (yield from read_name(reader)) or name
    closer = "```" if (yield from reader.word("```json", "```")) else _END_CALL
    is_call = yield from read_arguments(reader, calls, name, closer)
    yield from reader.skip("```", _END_CALL)
    return is_call


V31 = CallFormat(
    parsers=("deepseek_v31",),
    is_used_by=lambda template: _CALLS in template,
    read=_read,
    trigger=_CALLS,
    sloppy_starts=(_CALL, *BARE_STARTS),
    markers=_MARKERS,
    spelling=Spelling(_CALL, _SEPARATOR, _END_CALL, opening=_CALLS, closing=_END_CALLS),
)
V3 = replace(
    V31,
    parsers=("deepseek_v3",),
    is_used_by=lambda template: _CALLS in template and "```json" in template,
    spelling=Spelling(f"{_CALL}function{_SEPARATOR}", "\n```json\n", "\n```" + _END_CALL, "\n", _CALLS, _END_CALLS),
)
