"""Reading calls whose arguments are JSON, whether the name stands before them or in an object with them."""

import re

from disagg.text.calls import Calls
from disagg.text.reader import Reader, Reading, Sink
from disagg.text.tools.json_text import dump, read_text, read_value
from disagg.text.tools.value_types import Parameters

BARE_STARTS = ("{", "[")

_NAME = re.compile(r"[\w.:/-]*")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_LABEL_KEYS = ("id", "type")


def read_name(reader: Reader) -> Reading[str]:
    yield from reader.space()
    return (yield from reader.run(_NAME))


def read_arguments(reader: Reader, calls: Calls, name: str, closer: str = "") -> Reading[bool]:
    """Read the arguments that follow a name. If `closer` comes at once, there are none."""
    yield from reader.space()
    if not (first := (yield from reader.sees("{", '"', closer))) or not calls.begin(name):
        return False
    if first == closer:
        calls.arguments("{}")
        calls.end()
    elif (yield from _read_arguments(reader, calls.arguments)) or (yield from reader.peek()):
        calls.end()
    return True


def read_objects(reader: Reader, calls: Calls, is_tagged: bool) -> Reading[bool]:
    """Read one or several objects like `{"name": ..., "arguments": ...}`, perhaps in a list.

    With no tag before it, an answer in JSON looks much like a call, so the object must name an offered tool and hold
    nothing that a call would not.
    """
    if (is_listed := bool((yield from reader.word("[")))) and not is_tagged:
        calls.doubt()
    if not (yield from _read_object(reader, calls, is_tagged)):
        return False

    def another() -> Reading[bool]:
        yield from reader.word(",", ";")
        return (yield from _read_object(reader, calls, is_tagged and is_listed))

    while not calls.is_open and (yield from reader.attempt(another())):
        pass
    return not is_listed or bool((yield from reader.word("]"))) or not calls.in_doubt


def _read_object(reader: Reader, calls: Calls, is_tagged: bool) -> Reading[bool]:
    name, arguments, others, separator = "", list[str](), dict[str, str](), "{"
    while (yield from reader.word(separator)):
        separator, value = ",", list[str]()
        if (key := (yield from _read_key(reader, calls))) is None:
            break
        if key == "name" and not name:
            name = (yield from read_text(reader)) or ""
            if not name or (not is_tagged and calls.schema(name) is None):
                return False
        elif key in _ARGUMENT_KEYS and name and not arguments:
            return (yield from _stream_rest(reader, calls, name, is_tagged))
        elif key in _ARGUMENT_KEYS and not arguments:
            if not (yield from _read_arguments(reader, arguments.append)):
                return False
        elif (key in _LABEL_KEYS or (name and is_tagged)) and (yield from read_value(reader, value.append)):
            others[key] = "".join(value)
        else:
            return False
    if not name or not (yield from reader.word("}")):
        return False
    parameters = Parameters(calls.schema(name) or {})
    loose = [f"{dump(key)}: {text}" for key, text in others.items() if key not in _LABEL_KEYS or key in parameters]
    if loose:  # the model has written arguments beside the name
        calls.doubt()
    if (arguments and loose) or (calls.in_doubt and not is_tagged and not arguments) or not calls.begin(name):
        return False
    calls.arguments("".join(arguments) or "{" + ", ".join(loose) + "}")
    calls.end()
    return True


def _stream_rest(reader: Reader, calls: Calls, name: str, is_tagged: bool) -> Reading[bool]:
    """Read an object from its arguments on. A later member that is not a label is left unread, and so becomes text."""

    def label() -> Reading[bool]:
        is_label = (yield from reader.word(",")) and (yield from _read_key(reader, calls)) in _LABEL_KEYS
        return bool(is_label) and (yield from read_value(reader, lambda text: None))

    def closing() -> Reading[str]:
        yield from reader.word(",")
        return (yield from reader.word("}"))

    yield from reader.space()
    if not (yield from reader.sees(*(("{", '"', "[", "null", "None") if is_tagged else ("{", '"')))):
        return False
    if not calls.begin(name):
        return False
    if (yield from _read_arguments(reader, calls.arguments)) or (yield from reader.peek()):
        calls.end()
    while (yield from reader.attempt(label())):
        pass
    if not (yield from reader.attempt(closing())) and calls.in_doubt:
        calls.is_open = True  # which keeps it from being recovered
    return True


def _read_key(reader: Reader, calls: Calls) -> Reading[str | None]:
    yield from reader.space()
    if (quote := (yield from reader.accept('"', "'"))) == "'":
        calls.doubt()
    key = yield from reader.run(_NAME)
    return key if quote and (yield from reader.accept(quote)) and (yield from reader.word(":")) else None


def _read_arguments(reader: Reader, sink: Sink) -> Reading[bool]:
    """Pass on arguments, which some models put in a string, and return whether they were closed."""
    if (yield from reader.word("null", "None")):
        sink("{}")
        return True
    start = reader.position
    if (text := (yield from read_text(reader))) is None:
        reader.rewind(start)
        return (yield from read_value(reader, sink))
    sink(text or "{}")
    return True
