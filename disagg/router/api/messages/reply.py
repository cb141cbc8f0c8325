"""The replies, events and errors of the Messages API."""

import secrets
from contextlib import suppress

import msgspec

from disagg.router.api.blocks import Block, BlockRenderer
from disagg.router.api.messages.body import MessagesBody
from disagg.router.api.thoughts import pack_thought
from disagg.router.errors import ApiError, OverflowApiError
from disagg.router.events import CallStart, Reasoning, Text
from disagg.router.model import PreparedRequest
from disagg.text.calls import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def render_error(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    fields = {"type": kind, "message": error.message}
    if isinstance(error, OverflowApiError):
        # Clients match this wording. A prompt that fills the context exactly is one token too long.
        most = min(error.max_model_len, error.prompt_tokens - 1)
        fields |= {"message": f"prompt is too long: {error.prompt_tokens} tokens > {most} maximum"}
    return {"type": "error", "error": fields | ({"code": error.code} if error.code else {})}


class MessageRenderer(BlockRenderer):
    """Renders a message.

    A call is held back until it is complete, unless its tool has `eager_input_streaming`. Clients read partial JSON as
    if it were whole, so they would otherwise run a call that had been cut short.
    """

    def __init__(self, body: MessagesBody, prepared: PreparedRequest) -> None:
        super().__init__(prepared, f"msg_{secrets.token_hex(12)}")
        self._eager_tools = {tool.name for tool in body.tools if tool.eager_input_streaming and prepared.request.stream}
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._is_short_of_context = prepared.prompts[0].job.params.max_tokens != body.max_tokens
        self._content: list[Json] = []  # the blocks that are closed

    def reply(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._prepared.model.name}
        return head | {"content": self._content, **self._stop(), "usage": self._render_usage()}

    def _on_begin(self) -> None:
        self._emit("message_start", message=self.reply())

    def _on_open(self, block: Block) -> None:
        match block.first:
            case Text():
                self._start(type="text", text="")
            case Reasoning():
                self._start(type="thinking", thinking="", signature="")
            case CallStart(call_id, name) if name in self._eager_tools:
                self._start(type="tool_use", id=call_id, name=name, input={})

    def _on_grow(self, block: Block, piece: str) -> None:
        match block.first:
            case Text():
                self._delta(type="text_delta", text=piece)
            case Reasoning() if not self._omits_thinking:
                self._delta(type="thinking_delta", thinking=piece)
            case CallStart(_, name) if name in self._eager_tools:
                self._delta(type="input_json_delta", partial_json=piece)

    def _on_close(self, block: Block) -> None:
        match block.first:
            case Text():
                self._finish(type="text", text=block.text)
            case Reasoning():
                shown, packed = ("", block.text) if self._omits_thinking else (block.text, "")
                self._delta(type="signature_delta", signature=(signature := pack_thought(packed)))
                self._finish(type="thinking", thinking=shown, signature=signature)
            case CallStart(_, name) if block.is_cut and name not in self._eager_tools:
                self._start(type="text", text="")
                self._delta(type="text_delta", text=(text := f"[Unfinished call to {name}] {block.text}"))
                self._finish(type="text", text=text)
            case CallStart(call_id, name):
                arguments = _as_object(block.text)
                if name not in self._eager_tools:
                    self._start(type="tool_use", id=call_id, name=name, input={})
                    self._delta(type="input_json_delta", partial_json=msgspec.json.encode(arguments).decode())
                self._finish(type="tool_use", id=call_id, name=name, input=arguments)

    def _on_ending(self, error: ApiError | None) -> None:
        if error:
            self._emit("error", error=render_error(error)["error"])
        else:
            self._emit("message_delta", delta=self._stop(), usage=self._render_usage())
            self._emit("message_stop")

    def _start(self, **block: object) -> None:
        self._emit("content_block_start", index=len(self._content), content_block=block)

    def _delta(self, **delta: object) -> None:
        self._emit("content_block_delta", index=len(self._content), delta=delta)

    def _finish(self, **block: object) -> None:
        self._emit("content_block_stop", index=len(self._content))
        self._content.append(block)

    def _stop(self) -> Json:
        if (end := self._end) is None:
            reason = None
        elif end.reason == "length":
            reason = "model_context_window_exceeded" if self._is_short_of_context else "max_tokens"
        elif not end.cut_call and any(block["type"] == "tool_use" for block in self._content):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if end.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": end.stop_string if end and reason == "stop_sequence" else None}

    def _render_usage(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # Anthropic's three counts of input add up
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _as_object(arguments: str) -> Json:
    """A call's input. It has to be an object, so anything else is wrapped, for the tool to refuse."""
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(arguments or "{}", type=dict)
    return {"INVALID_JSON": arguments}
