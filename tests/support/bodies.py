"""Bodies that grow in one way each, for every route, with the limit at which the router refuses that growth."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from uuid import uuid4

from disagg.config.errors import InvalidRequest
from disagg.router.api import chat, completions, messages, responses
from disagg.router.errors import ApiError

MIB, VALUES = 2**20, 2**18
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
COUNT = "/v1/messages/count_tokens"
PARSERS = {CHAT: chat.parse, COMPLETIONS: completions.parse, RESPONSES: responses.parse, MESSAGES: messages.parse}
HELLO = [{"role": "user", "content": "Hi"}]
LEAST = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    RESPONSES: {"input": HELLO, "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    COUNT: {"messages": HELLO},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}


class Shape(NamedTuple):
    path: str
    name: str
    fields: Callable[[int], dict]
    within: int  # a size at the limit, or just under it
    past: int
    refusal: str  # part of the message for a size that is past the limit
    usual: int

    def body(self, size):
        return json.dumps(LEAST[self.path] | self.fields(size), separators=(",", ":"), ensure_ascii=False).encode()

    def __str__(self):
        return f"{self.path} {self.name}"


def _counted(path, name, fields, limit, refusal, usual):
    return Shape(path, name, fields, limit, limit + 1, refusal, usual)


def _values(path, name, fields, each=1):
    """A shape in which each unit of size is so many JSON values."""
    return Shape(path, name, fields, (VALUES - 64) // each, VALUES // each + 1, "262144 JSON values", 1000)


def _turns(count):
    return [{"role": ("user", "assistant")[(count - 1 - i) % 2], "content": f"Turn {i}."} for i in range(count)]


def _tool(path, index, schema):
    if path in (MESSAGES, COUNT):
        return {"name": f"f{index}", "input_schema": schema}
    function = {"name": f"f{index}", "parameters": schema}
    return {"type": "function"} | ({"function": function} if path == CHAT else function | {"strict": False})


def _call(arguments):
    return {"id": "a", "function": {"name": "f", "arguments": arguments}}


def _of_conversations(path):
    history, part = ("input", "input_text") if path == RESPONSES else ("messages", "text")

    def saying(content):
        return {history: [{"role": "user", "content": content}]}

    def properties(count):
        return {"tools": [_tool(path, 0, {"properties": {f"p{i}": {} for i in range(count)}})]}

    yield _counted(path, "turns", lambda n: {history: _turns(n)}, 8192, "at most 8192", 100)
    yield _counted(path, "tools", lambda n: {"tools": [_tool(path, i, {}) for i in range(n)]}, 512, "at most 512", 20)
    yield _values(path, "parts", lambda n: saying([{"type": part, "text": "a"}] * n), 3)
    yield _values(path, "wrong parts", lambda n: saying([1] * n))
    yield _values(path, "properties", properties, 2)
    yield Shape(path, "text", lambda n: saying("1 2 " * n), 8 * MIB - 64, 8 * MIB, "larger than 32 MiB", 10_000)
    yield Shape(path, "wide text", lambda n: saying("😀" + " " * n), 32 * MIB - 256, 32 * MIB, "larger than", 40_000)


def _of_sampling(path):
    stop = "stop_sequences" if path == MESSAGES else "stop"
    yield _counted(path, "stops", lambda n: {stop: [f"{i:4096}" for i in range(n)]}, 64, "at most 64", 4)
    yield _counted(path, "stop length", lambda n: {stop: ["a" * n]}, 4096, "at most 4096", 40)
    yield _values(path, "wrong stops", lambda n: {stop: [1] * n})
    yield _values(path, "wrong biases", lambda n: {"logit_bias": {f"t{i}": "" for i in range(n)}})
    yield _counted(
        path, "biases", lambda n: {"logit_bias": dict.fromkeys(map(str, range(n)), 1)}, 1024, "at most 1024", 20
    )
    yield _values(path, "wrong choices", lambda n: {"structured_outputs": {"choice": [1] * n}})
    yield _values(path, "unknown options", lambda n: {"structured_outputs": dict.fromkeys(map(str, range(n)), 1)})
    yield _counted(path, "regex", lambda n: {"structured_outputs": {"regex": "(" * n}}, MIB, "at most 1048576", 1000)


def _shapes():
    for path in LEAST:
        yield _values(path, "ignored lists", lambda n: {"unknown": [[]] * n}, 2)
        yield _values(path, "ignored fields", lambda n: dict.fromkeys(map(str, range(n)), 1))
        yield _values(path, "long numbers", lambda n: {"unknown": [10**79] * n}, 129)
        yield Shape(path, "model name", lambda n: {"model": "m" * n}, 32 * MIB - 256, 32 * MIB, "larger than", 10_000)
    for path in (CHAT, RESPONSES, MESSAGES, COUNT):
        yield from _of_conversations(path)
    for path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES):
        yield from _of_sampling(path)

    def calling(calls):
        return {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}]}

    yield _values(CHAT, "wrong documents", lambda n: {"documents": [1] * n})
    yield _values(CHAT, "wrong calls", lambda n: calling([1] * n))
    yield _values(CHAT, "calls", lambda n: calling([_call("")] * n), 5)
    yield _values(CHAT, "JSON in arguments", lambda n: calling([_call(json.dumps({"a": [[]] * n}))]), 2)
    yield _counted(CHAT, "n", lambda n: {"n": n}, 128, "or equal to 128", 4)
    yield _counted(COMPLETIONS, "prompts", lambda n: {"prompt": ["Hi"] * n}, 1024, "at most 1024", 16)
    yield Shape(COMPLETIONS, "token ids", lambda n: {"prompt": [30] * n}, 8 * MIB, 9 * MIB, "8388608 token ids", 10_000)
    yield Shape(COMPLETIONS, "text", lambda n: {"prompt": "1 2 " * n}, 8 * MIB - 64, 8 * MIB, "larger than", 10_000)
    yield _counted("/tokenize", "tokens", lambda n: {"prompt": ("1 2 " * n)[:n]}, MIB, "over 1048576 tokens", 40_000)
    yield _counted("/detokenize", "tokens", lambda n: {"tokens": [50] * n}, MIB, "at most 1048576", 10_000)


SHAPES = list(_shapes())


def prepare(model, shape, body):
    """Do what a router does with a body before it queues or refuses it, with nothing remembered from earlier ones."""
    with suppress(InvalidRequest, ApiError):
        request, make_renderer = PARSERS[shape.path](body)
        make_renderer(model.prepare(replace(request, cache_salt=uuid4().hex)))


class MemoryWatch:
    """How far a Linux process's resident memory rises above what it has now."""

    def __init__(self, pid):
        self._folder = f"/proc/{pid}"
        with open(f"{self._folder}/clear_refs", "w") as file:
            file.write("5")  # which resets the peak
        self._start = self._peak()

    def growth(self):
        return self._peak() - self._start

    def _peak(self):
        with open(f"{self._folder}/status") as file:
            return next(1024 * int(line.split()[1]) for line in file if line.startswith("VmHWM"))


def allowed_growth(body_bytes):
    return 20 * body_bytes + 64 * MIB
