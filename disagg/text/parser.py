"""A reply's text, split as it comes into reasoning, content and tool calls."""

import ast
import json
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from disagg.text import calls
from disagg.text.calls import Thinking, Toolset
from disagg.text.reader import Reader, Reading

_ARGUMENT_KEYS = ("arguments", "parameters")
_END_VALUE = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")  # models forget the first at times


class Part(NamedTuple):
    kind: Literal["reasoning", "content", "name", "arguments"]  # a name begins a call
    text: str


class Parser:
    """Splits one choice's text into parts as it arrives.

    What looks like a call is content after all if it gives no name. Once it has a name, its arguments are passed on
    unchecked.
    """

    def __init__(self, thinking: Thinking, tools: Toolset | None) -> None:
        self._reader, self._parts = Reader(), list[Part]()
        self._calls = 0
        self._is_thinking = self.was_thinking = False  # the latter is about the text that was last pushed
        self._tools, self._is_unwanted = tools, False
        self._content, self._arguments = partial(self._emit, "content"), partial(self._emit, "arguments")
        self._reading = self._read(thinking)

    def push(self, text: str, last: bool) -> list[Part]:
        self.was_thinking = self._is_thinking
        self._reader.feed(text, last)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _emit(self, kind: Literal["reasoning", "content", "name", "arguments"], text: str) -> None:
        if text and not (self._is_unwanted and kind in ("name", "arguments")):
            self._parts.append(Part(kind, text))

    def _begin_call(self, name: str) -> None:
        assert self._tools is not None
        self._is_unwanted = bool(self._calls) and not self._tools.parallel
        self._calls += 1
        self._emit("name", name)

    def _read(self, thinking: Thinking) -> Reading[None]:
        reader = self._reader
        if thinking != "never" and not (yield from reader.word(calls.THINK)) and thinking == "may_begin":
            reader.rewind()
        elif thinking != "never":
            self._is_thinking = self.was_thinking = True
            yield from reader.space()
            yield from reader.until([calls.END_THINK], partial(self._emit, "reasoning"), trim=True)
            yield from reader.word(calls.END_THINK)
            self._is_thinking = False
            yield from reader.space()
        if self._tools and (trigger := self._tools.format.trigger):
            while (yield from reader.until([trigger], self._content, trim=True)):
                reader.mark()
                opening, before = (yield from reader.space()) + trigger, self._calls
                yield from reader.accept(trigger)
                yield from (self._tagged_call() if trigger == calls.CALL else self._deepseek_calls())
                if self._calls == before:
                    reader.rewind()
                    yield from reader.accept(opening)
                    self._content(opening)
                else:
                    yield from reader.space()
        elif self._tools:
            yield from self._bare_calls()
        yield from reader.until([], self._content)

    def _tagged_call(self) -> Reading[None]:
        before = self._calls
        yield from (self._xml_call() if (yield from self._reader.word("<function=")) else self._json_call())
        if self._calls > before:
            yield from self._reader.until([calls.END_CALL, calls.CALL], _drop)
            yield from self._reader.accept(calls.END_CALL)

    def _bare_calls(self) -> Reading[None]:
        reader, before = self._reader, -1
        while self._calls > before:
            before = self._calls
            reader.mark()
            yield from reader.word(calls.PYTHON_TAG)
            yield from self._json_call()
            if self._calls > before:
                yield from reader.word(";")
                yield from reader.space()
        reader.rewind()

    def _json_call(self) -> Reading[None]:
        """Read a JSON object with a name and arguments, in either order."""
        assert self._tools is not None
        reader, named, early, has_arguments = self._reader, False, list[str](), False
        separator = "{"
        while (yield from reader.word(separator)):
            separator, key = ",", (yield from self._json_string())
            if not (yield from reader.word(":")) or not (named or key in ("name", "type", *_ARGUMENT_KEYS)):
                break
            yield from reader.space()
            if key == "name" and not named:
                name = yield from self._json_string()
                # With no tag around it, an answer in JSON looks just like a call.
                if not name or not (self._tools.format.trigger or name in self._tools.parameters):
                    return
                self._begin_call(name)
                self._arguments("".join(early))
                named = True
            elif key in _ARGUMENT_KEYS and not has_arguments and (first := (yield from reader.peek())) in ("{", '"'):
                sink, has_arguments = self._arguments if named else early.append, True
                if first == "{":
                    yield from reader.json_value(sink)
                else:
                    sink((yield from self._json_string()) or "{}")
            else:
                yield from reader.json_value(_drop)
        if named and (yield from reader.word("}")) and not has_arguments:
            self._arguments("{}")

    def _json_string(self) -> Reading[str]:
        """Read a JSON string, or return an empty one if something else follows."""
        yield from self._reader.space()
        if (yield from self._reader.peek()) == '"':
            fragments: list[str] = []
            yield from self._reader.json_value(fragments.append)
            with suppress(ValueError):
                return _without_surrogates(json.loads("".join(fragments), strict=False))
        return ""

    def _up_to(self, marker: str) -> Reading[str]:
        """Read a name that ends with the marker, or return an empty one if the line ends first."""
        fragments: list[str] = []
        yield from self._reader.until([marker, "\n"], fragments.append)
        return "".join(fragments).strip() if (yield from self._reader.accept(marker)) else ""

    def _xml_call(self) -> Reading[None]:
        """Read a call in Qwen3-Coder's XML. Its values are bare text, so the tool's schema says which are strings."""
        assert self._tools is not None
        reader, separator = self._reader, ""
        if not (name := (yield from self._up_to(">"))):
            return
        self._begin_call(name)
        self._arguments("{")
        properties = self._tools.parameters.get(name, {}).get("properties")
        while (yield from reader.word("<parameter=")) and (key := (yield from self._up_to(">"))):
            self._arguments(f"{separator}{_dump(key)}: ")
            separator, types = ", ", _types(properties.get(key) if isinstance(properties, dict) else None)
            yield from reader.accept("\n")
            if types == {"string"}:
                self._arguments('"')
                yield from reader.until(_END_VALUE, lambda text: self._arguments(_dump(text)[1:-1]))
                self._arguments('"')
            else:
                fragments: list[str] = []
                yield from reader.until(_END_VALUE, fragments.append)
                self._arguments(_as_json("".join(fragments), types))
            yield from reader.word("</parameter>")
        self._arguments("}")

    def _deepseek_calls(self) -> Reading[None]:
        """Read calls in either of DeepSeek's formats.

        V3 has the type before the separator, and fenced JSON after the name. V3.1 has only a name and JSON.
        """
        reader = self._reader
        while (yield from reader.word(calls.DEEP_CALL)) and (name := (yield from self._up_to(calls.DEEP_SEP))):
            yield from reader.space()
            if name == "function" and (yield from reader.peek()) != "{":
                if not (name := (yield from self._up_to("\n"))):
                    return
                yield from reader.word("```json")
                yield from reader.space()
            self._begin_call(name)
            if (yield from reader.peek()) == "{":
                yield from reader.json_value(self._arguments)
            else:
                self._arguments("{}")
            yield from reader.until([calls.END_DEEP_CALL], _drop)
            yield from reader.accept(calls.END_DEEP_CALL)
        yield from reader.accept(calls.END_DEEP_CALLS)


def _drop(text: str) -> None:
    pass


def _without_surrogates(text: str) -> str:
    """Replace any half of a surrogate pair, which a JSON escape can name but UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def _dump(value: Any) -> str:
    return _without_surrogates(json.dumps(value, ensure_ascii=False, allow_nan=False))


def _types(schema: Any) -> set[str]:
    """The JSON types that a schema allows, or an empty set if it does not say."""
    if not isinstance(schema, dict):
        return set()
    if isinstance(branches := schema.get("anyOf") or schema.get("oneOf"), list):
        return {name for branch in branches for name in _types(branch) or {"any"}}
    named = schema.get("type", [])
    if not named and isinstance(values := schema.get("enum"), list) and all(type(value) is str for value in values):
        return {"string"}
    return {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}


def _as_json(text: str, types: set[str]) -> str:
    """Turn a bare value into JSON. Templates write scalars as Python does, so models say `True` and `None` too."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text.strip())
            if value is None or types != {"string", "null"}:
                return _dump(value)
    return _dump(text)
