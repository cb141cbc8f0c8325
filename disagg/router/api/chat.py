"""OpenAI's Chat Completions API, with vLLM's additions."""

from functools import partial

from disagg.config.errors import InvalidRequest
from disagg.router.api.dialect import Dialect, ParsedRequest
from disagg.router.api.json_limits import decode_object
from disagg.router.api.openai.bodies import ConversationBody, SamplingBody, TopLogprobs
from disagg.router.api.openai.replies import ChoicesRenderer, render_error, text_of
from disagg.router.events import CallArguments, CallStart, Delta, End, Event, Reasoning, Text
from disagg.router.model import PreparedRequest
from disagg.text.calls import Json


class ChatBody(SamplingBody, ConversationBody):
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


def parse(raw: bytes) -> ParsedRequest:
    body = ChatBody.parse(decode_object(raw))
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    conversation, logprobs = body.conversation(body.parallel_tool_calls), body.top_logprobs if body.logprobs else None
    more = {"include_reasoning": body.include_reasoning, "repeats_prompt": body.echo}
    return body.request(conversation, logprobs, body.prompt_logprobs, **more), partial(_Renderer, body)


class _Renderer(ChoicesRenderer):
    def __init__(self, body: ChatBody, prepared: PreparedRequest) -> None:
        super().__init__(body, prepared, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        self._echo = body.messages[-1].content if body.echo and body.messages[-1].role == "assistant" else ""
        self._call_counts = [0] * body.n

    def _opening(self) -> bytes:
        """A chunk with the role for each choice, since clients that join chunks expect choices to appear in order."""
        delta = {"role": "assistant"} if self._prepared.is_parsed else {"role": "assistant", "content": ""}
        first, *others = [
            {"index": i, "delta": delta, "logprobs": None, "finish_reason": None} for i in range(self._body.n)
        ]
        return self._chunk(first, **self._about_prompt(0)) + b"".join(map(self._chunk, others))

    def _beside_choices(self) -> Json:
        return self._about_prompt(0)

    def _content(self, index: int, deltas: list[Delta], events: list[Event]) -> Json:
        echo = "" if index in self._begun else self._echo
        said = self._message(index, echo, events) if self._prepared.is_parsed else {"content": echo + text_of(events)}
        empty = {"role": "assistant", "content": None if said else "", "refusal": None}
        fields: Json = {"delta": said} if self._body.stream else {"message": empty | said}
        if self._top is not None:
            fields["logprobs"] = self._logprobs.for_chat((d.sample.token, d.sample.logprobs) for d in deltas)
        has_stopped = any(isinstance(event, End) and event.reason == "stop" and not event.cut_call for event in events)
        if self._call_counts[index] and has_stopped:
            fields["finish_reason"] = "tool_calls"
        return fields

    def _message(self, index: int, echo: str, events: list[Event]) -> Json:
        """The content, reasoning and calls that these events add to a choice's message."""
        said: Json = {"content": echo} if echo else {}
        calls: dict[int, Json] = {}
        for event in events:
            match event:
                case Text(text):
                    said["content"] = said.get("content", "") + text
                case Reasoning(text):
                    said["reasoning"] = said.get("reasoning", "") + text
                case CallStart(call_id, name):
                    function = {"name": name, "arguments": ""}
                    calls[self._call_counts[index]] = {"id": call_id, "type": "function", "function": function}
                    self._call_counts[index] += 1
                case CallArguments(text):
                    call = calls.setdefault(self._call_counts[index] - 1, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += text
        if "reasoning" in said:
            said["reasoning_content"] = said["reasoning"]  # DeepSeek's name for it, and vLLM's former one
        if calls:
            said["tool_calls"] = [{"index": i} | call if self._body.stream else call for i, call in calls.items()]
        return said


DIALECT = Dialect(render_error, parsers={"/v1/chat/completions": parse})
