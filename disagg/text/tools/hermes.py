"""Hermes's format, which Qwen2.5 and Qwen3 use as well.

<tool_call>
{"name": "look", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from disagg.text.calls import CallFormat, Calls, Spelling
from disagg.text.reader import Reader, Reading
from disagg.text.tools.json_calls import BARE_STARTS, read_objects
from disagg.text.tools.qwen3_coder import CALL, END_CALL, FUNCTION, read_function


def read(reader: Reader, calls: Calls) -> Reading[bool]:
    # Models that were trained on JSON or on XML slip into the other, and a grammar always dictates JSON.
    if (yield from reader.attempt(read_function(reader, calls))):
        return True
    is_tagged = bool((yield from reader.accept(CALL)))
    if is_fenced := (yield from reader.word("```json", "```")):
        calls.doubt()
    if not (yield from read_objects(reader, calls, is_tagged)):
        return False
    yield from reader.skip(*["}"] * is_tagged, *["```"] * bool(is_fenced), END_CALL)  # a brace too many is common
    return True


FORMAT = CallFormat(
    parsers=("hermes", "qwen3_coder", "qwen3_xml"),
    is_used_by=lambda template: CALL in template,
    read=read,
    trigger=CALL,
    sloppy_starts=(FUNCTION, *BARE_STARTS),
    markers=(CALL, END_CALL),
    spelling=Spelling(CALL + '\n{"name": "', '", "arguments": ', "}\n" + END_CALL, between="\n"),
)
