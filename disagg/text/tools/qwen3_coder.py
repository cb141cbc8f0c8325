"""The XML of Qwen3-Coder, Qwen3.5 and later, which has Hermes's outer tags and is part of the format in `hermes.py`.

<tool_call>
<function=look>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from disagg.text.calls import Calls
from disagg.text.reader import Reader, Reading
from disagg.text.tools.json_calls import read_arguments, read_name
from disagg.text.tools.tagged_values import Tags, read_values

CALL, END_CALL, FUNCTION, _END_FUNCTION = "<tool_call>", "</tool_call>", "<function=", "</function>"
_TAGS = Tags("<parameter=", (">",), "</parameter>", (_END_FUNCTION, END_CALL), (CALL, FUNCTION), padding="\n")


def read_function(reader: Reader, calls: Calls) -> Reading[bool]:
    """Read one `<function=...>`, which holds parameters or else JSON."""
    yield from reader.accept(CALL)
    if not (yield from reader.word(FUNCTION)):
        return False
    quote, name = (yield from reader.accept('"')), (yield from read_name(reader))
    if not (yield from reader.word(quote + ">")):
        return False
    yield from reader.space()
    if not (yield from reader.sees("{")):
        return (yield from read_values(reader, calls, name, _TAGS))
    is_call = yield from read_arguments(reader, calls, name)
    yield from reader.skip(*_TAGS.after_call)
    return is_call
