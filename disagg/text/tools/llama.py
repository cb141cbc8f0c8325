"""The format of Llama 3 and 4, in which a reply is bare JSON. Semicolons separate several calls.

{"name": "look", "parameters": {"city": "Oslo"}}
"""

from disagg.text.calls import CallFormat, Calls, Spelling
from disagg.text.reader import Reader, Reading
from disagg.text.tools.json_calls import BARE_STARTS, read_objects
from disagg.text.tools.qwen3_coder import FUNCTION, read_function

_PYTHON_TAG = "<|python_tag|>"


def _read(reader: Reader, calls: Calls) -> Reading[bool]:
    yield from reader.accept(_PYTHON_TAG)
    if (yield from reader.sees(FUNCTION)):  # Llama 3.1 was trained on `<function=look>{...}</function>` too
        calls.doubt()
        return (yield from read_function(reader, calls))
    is_call = yield from read_objects(reader, calls, is_tagged=False)
    yield from reader.word(";")
    return is_call


FORMAT = CallFormat(
    parsers=("llama3_json", "llama4_json"),
    is_used_by=lambda template: "<|start_header_id|>" in template and "ipython" in template,
    read=_read,
    trigger="",
    sloppy_starts=(_PYTHON_TAG, FUNCTION, *BARE_STARTS),
    markers=(),
    spelling=Spelling('{"name": "', '", "parameters": ', "}", between="; "),
)
