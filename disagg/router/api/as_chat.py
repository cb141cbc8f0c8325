"""Restating another dialect's request as a chat completion, so that a conversation has the same tokens in each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from disagg.router.api.chat import ChatBody
from disagg.router.request import Request
from disagg.text.calls import Json

# The fields that have the same name and meaning in every dialect. Most of them are vLLM's additions.
_COMMON_FIELDS = (
    *("model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("structured_outputs", "chat_template_kwargs", "cache_salt", "priority", "service_tier"),
)


def as_chat(fields: Json, **restated: Any) -> ChatBody:
    """The chat completion that has the common ones among a body's `fields`, and those that its dialect has restated."""
    return ChatBody.parse({name: fields.get(name) for name in _COMMON_FIELDS} | restated)


def request_of(chat: ChatBody, max_tokens: int | None, format_field: str) -> Request:
    """The request that a chat completion makes. `format_field` is the dialect's name for `response_format`.

    Agents ask for the same large `max_tokens` however long their history is, so it is cut to what the context has left.
    """
    logprobs = chat.top_logprobs if chat.logprobs else None
    more = {"default_max_tokens": max_tokens, "include_reasoning": chat.include_reasoning}
    request = chat.request(chat.conversation(chat.parallel_tool_calls), logprobs, None, **more)
    return request if chat.structured_outputs else replace(request, answer_grammar_field=format_field)


def function_tool(name: str, description: str | None, parameters: Json, strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def assistant_message(texts: list[str], thoughts: list[str], calls: Sequence[tuple[str, str, str | Json]]) -> Json:
    """One turn of the assistant. Each call is given as its id, its tool's name and its arguments."""
    return {
        "role": "assistant",
        "content": "\n".join(texts),
        "reasoning": "\n".join(filter(None, thoughts)) or None,
        "tool_calls": [{"id": id_, "function": {"name": name, "arguments": given}} for id_, name, given in calls],
    }
