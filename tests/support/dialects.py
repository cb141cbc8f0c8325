"""A small client for each dialect, with the same methods. Each checks the replies and events that it reads."""

import functools
import json
from dataclasses import dataclass, field

import pydantic

from tests.support import openapi

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ABOUT = "Today's weather."


@dataclass
class Said:
    """What a reply holds, in any dialect."""

    thought: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # each is a name and its arguments
    prompt_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)


def read_events(lines):
    """The data of server-sent events. An event's name, if it has one, must be its type."""
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line[7:]
        elif line.startswith("data: {"):
            event = json.loads(line[6:])
            assert event.get("type") == name
            yield event


class Chat:
    path = "/v1/chat/completions"

    def body(self, system, question, limit=100):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        tool = {"type": "function", "function": {"name": "weather", "description": ABOUT, "parameters": SCHEMA}}
        return {"messages": messages, "tools": [tool], "max_tokens": limit, "stream_options": {"include_usage": True}}

    def answered(self, body, reply, result):
        message = reply["choices"][0]["message"]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in message["tool_calls"]]
        return body | {"messages": [*body["messages"], message, *results]}

    def joined(self, events):
        *chunks, last = events
        message, calls = {"role": "assistant"}, []
        for delta in (chunk["choices"][0]["delta"] for chunk in chunks):
            message |= {name: message.get(name, "") + delta[name] for name in ("content", "reasoning") if name in delta}
            for call in delta.get("tool_calls", ()):
                if "id" in call:
                    calls.append(call)
                else:
                    calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        return last | {"choices": [{"message": message | {"tool_calls": calls}}]}

    def said(self, reply):
        message, usage = reply["choices"][0]["message"], reply["usage"]
        calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in message.get("tool_calls", ())]
        counts = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        return Said(message.get("reasoning", ""), message.get("content") or "", calls, *counts)


class Responses:
    path = "/v1/responses"

    def body(self, system, question, limit=100):
        tool = {"type": "function", "name": "weather", "description": ABOUT, "parameters": SCHEMA}
        items = [{"role": "user", "content": question}]
        return {"instructions": system, "input": items, "tools": [tool], "max_output_tokens": limit}

    def answered(self, body, reply, result):
        calls = [item["call_id"] for item in reply["output"] if "call_id" in item]
        results = [{"type": "function_call_output", "call_id": call, "output": result} for call in calls]
        return body | {"input": [*body["input"], *reply["output"], *results]}

    def joined(self, events):
        """The last event's response, which the events before it must have built one item at a time."""
        from openai.types.responses import ResponseStreamEvent

        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
        assert len({event["response"]["id"] for event in events if "response" in event}) == 1
        for event in {event["type"]: event for event in events}.values():
            self._validate(event, ResponseStreamEvent, "ResponseStreamEvent")
        items, opened, text = [], None, ""
        for event in events[2:-1]:
            if event["type"] == "error":
                assert (event, events[-1]["type"]) == (events[-2], "response.failed")
                return events[-1]["response"]
            assert event["output_index"] == len(items)
            if event["type"] == "response.output_item.added":
                assert opened is None
                opened, text = event["item"]["id"], ""
            elif event["type"] == "response.output_item.done":
                item = event["item"]
                whole = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
                assert (item["id"], whole) == (opened, text)
                items, opened = [*items, item], None
            else:
                assert event["item_id"] == opened
                text += event.get("delta", "")
        assert events[-1]["response"]["output"] == items
        return events[-1]["response"]

    def check(self, reply):
        from openai.types.responses import Response

        self._validate(reply, Response, "Response")
        return reply

    def said(self, reply):
        def text(kind):
            return "".join(item["content"][0]["text"] for item in reply["output"] if item["type"] == kind)

        usage = self.check(reply)["usage"]
        calls = [(item["name"], json.loads(item["arguments"])) for item in reply["output"] if "arguments" in item]
        return Said(
            text("reasoning"),
            text("message"),
            calls,
            usage["input_tokens"],
            usage["input_tokens_details"]["cached_tokens"],
        )

    def _validate(self, value, sdk_type, schema_name):
        _adapter(sdk_type).validate_python(value)
        if openapi.PATH.exists():
            openapi.validator(schema_name).validate(value)


class Messages:
    path = "/v1/messages"

    def body(self, system, question, limit=100):
        tool = {"name": "weather", "description": ABOUT, "input_schema": SCHEMA}
        return {
            "system": system,
            "messages": [{"role": "user", "content": question}],
            "tools": [tool],
            "max_tokens": limit,
        }

    def answered(self, body, reply, result):
        calls = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call, "content": result} for call in calls]
        turns = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]
        return body | {"messages": [*body["messages"], *turns]}

    def joined(self, events):
        """The message that the events build, one block at a time."""
        from anthropic.types import RawMessageStreamEvent

        first, *middle, ending, last = events = [event for event in events if event["type"] != "ping"]
        assert [e["type"] for e in (first, ending, last)] == ["message_start", "message_delta", "message_stop"]
        for event in events:
            _adapter(RawMessageStreamEvent).validate_python(event)
        blocks, block = [], None
        for event in middle:
            assert event["index"] == len(blocks) and (block is None) == (event["type"] == "content_block_start")
            if event["type"] == "content_block_start":
                block = dict(event["content_block"])
            elif event["type"] == "content_block_delta":
                block |= {name: block.get(name, "") + piece for name, piece in event["delta"].items() if name != "type"}
            else:
                arguments = {"input": json.loads(block.pop("partial_json"))} if "partial_json" in block else {}
                blocks, block = [*blocks, block | arguments], None
        return first["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}

    def check(self, reply):
        from anthropic.types import Message

        Message.model_validate(reply)
        return reply

    def said(self, reply):
        blocks, usage = self.check(reply)["content"], reply["usage"]
        thought, text = ("".join(block.get(name, "") for block in blocks) for name in ("thinking", "text"))
        calls, cached = [(b["name"], b["input"]) for b in blocks if "input" in b], usage["cache_read_input_tokens"]
        return Said(thought, text, calls, usage["input_tokens"] + cached, cached)


_adapter = functools.cache(pydantic.TypeAdapter)

CHAT, RESPONSES, MESSAGES = DIALECTS = Chat(), Responses(), Messages()


def ask(router, dialect, body, stream=False, **options):
    """The reply to a body. That of a stream is put together from its events."""
    response = router.http.post(dialect.path, json=body | {"stream": stream}, **options)
    assert response.status_code == 200, response.text
    return dialect.joined(list(read_events(response.iter_lines()))) if stream else response.json()
