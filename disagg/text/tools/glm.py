"""The format of GLM-4.5 and later. Before GLM-4.7, a line break follows the name, each key and each value.

<tool_call>look<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>
"""

from dataclasses import replace

from disagg.text.calls import Calls
from disagg.text.reader import Reader, Reading
from disagg.text.tools import hermes
from disagg.text.tools.json_calls import read_name
from disagg.text.tools.qwen3_coder import CALL, END_CALL
from disagg.text.tools.tagged_values import Tags, read_values

_TAGS = Tags("<arg_key>", ("</arg_key>", "<arg_value>"), "</arg_value>", (END_CALL,), (CALL,))


def _read_tagged(reader: Reader, calls: Calls) -> Reading[bool]:
    if not (yield from reader.accept(CALL)):
        return False
    return (yield from read_values(reader, calls, (yield from read_name(reader)), _TAGS))


def _read(reader: Reader, calls: Calls) -> Reading[bool]:
    # A grammar dictates Hermes's JSON within the same outer tags.
    return (yield from reader.attempt(_read_tagged(reader, calls))) or (yield from hermes.read(reader, calls))


FORMAT = replace(
    hermes.FORMAT,
    parsers=("glm45", "glm47"),
    is_used_by=lambda template: CALL in template and _TAGS.before_key in template,
    read=_read,
    markers=(CALL, END_CALL, _TAGS.before_key, *_TAGS.after_key, _TAGS.after_value),
)
