"""Kimi K2's format. A call's id is its only name, and a pair of markers lies around all the calls.

<|tool_call_begin|>functions.look:0<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|>
"""

import re

from disagg.text.calls import CallFormat, Calls, Spelling
from disagg.text.reader import Reader, Reading
from disagg.text.tools.json_calls import read_arguments, read_name

_MARKERS = _CALLS, _CALL, _ARGUMENTS, _END_CALL, _END_CALLS = tuple(
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)
_PREFIX, _NUMBER = "functions.", re.compile(r":\d+\Z")


def _read(reader: Reader, calls: Calls) -> Reading[bool]:
    before = calls.count
    yield from reader.accept(_CALLS)
    while not calls.is_open and (yield from reader.attempt(_read_call(reader, calls))):
        pass
    yield from reader.skip(_END_CALLS)
    return calls.count > before


def _read_call(reader: Reader, calls: Calls) -> Reading[bool]:
    if not (yield from reader.word(_CALL)):
        return False
    name = _NUMBER.sub("", (yield from read_name(reader)).removeprefix(_PREFIX))
    yield from reader.word(_ARGUMENTS)
    is_call = yield from read_arguments(reader, calls, name, _END_CALL)
    yield from reader.skip(_END_CALL)
    return is_call


FORMAT = CallFormat(
    parsers=("kimi_k2",),
    is_used_by=lambda template: _CALLS in template,
    read=_read,
    trigger=_CALLS,
    sloppy_starts=(_CALL,),
    markers=_MARKERS,
    spelling=Spelling(_CALL + _PREFIX, _ARGUMENTS, _END_CALL, opening=_CALLS, closing=_END_CALLS, is_numbered=True),
    call_id=lambda name, index, given: f"{_PREFIX}{name}:{index}",
)
