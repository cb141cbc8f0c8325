"""The replies, events and errors of the Responses API."""

import re
import secrets
import time
from itertools import count

from disagg.router.api.blocks import Block, BlockRenderer
from disagg.router.api.openai import replies
from disagg.router.api.openai.logprobs import LogprobsFormatter, Scored
from disagg.router.api.responses.body import ResponsesBody
from disagg.router.api.responses.tools import custom_input, full_name, with_namespaces
from disagg.router.api.thoughts import pack_thought
from disagg.router.errors import ApiError
from disagg.router.events import CallStart, Delta, Reasoning, Text
from disagg.router.model import PreparedRequest
from disagg.text.calls import Json

_OWN_PARAMS = {"messages": "input", "prompt": "input", "max_tokens": "max_output_tokens"}
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})_[0-9]+")  # a prefix, its response's id, and its index in the output


def render_error(error: ApiError) -> Json:
    is_own = error.param == "prompt" and error.code is None  # here, `prompt` names a template that OpenAI stores
    param = error.param if is_own else _OWN_PARAMS.get(error.param or "", error.param)
    return replies.render_error(ApiError(error.status, error.message, param, error.code))


def response_of(item_id: str) -> str | None:
    """The id of the response that had this item in its output, or None if the item is from another server."""
    return f"resp_{found[1]}" if (found := _ITEM_ID.fullmatch(item_id)) else None


class ResponseRenderer(BlockRenderer):
    def __init__(self, body: ResponsesBody, prepared: PreparedRequest) -> None:
        super().__init__(prepared, f"resp_{secrets.token_hex(12)}")
        self.is_stored = False
        params = prepared.prompts[0].job.params
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": prepared.model.name}
        self._head |= body.echo() | {"temperature": params.temperature, "top_p": params.top_p}
        self._tools = {full_name(space, tool.name): (space, tool) for space, tool in with_namespaces(body.tools)}
        self._packs_thoughts = "reasoning.encrypted_content" in body.include
        self._output: list[Json] = []  # its last item may still be open
        self._error: ApiError | None = None
        self._sequence_numbers = count()
        self._formatter = LogprobsFormatter(prepared.model.tokenizer, as_ids=False)
        self._scored: list[Scored] = []  # the tokens whose text has not been sent yet
        self._logprobs: list[Json] = []  # of the open message's text

    def reply(self) -> Json:
        end, error, usage = self._end, self._error, self._usage
        is_complete = end is not None and end.reason == "stop" and not end.cut_call
        reply = self._head | {
            "status": "failed" if error else "completed" if is_complete else "incomplete" if end else "in_progress",
            "error": error and {"code": "server_error", "message": error.message},
            "incomplete_details": {"reason": "max_output_tokens"} if end and end.reason == "length" else None,
            "output": self._output,
            "store": self.is_stored,
        }
        if end:
            reply["usage"] = {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            }
        return reply

    def take(self, delta: Delta) -> None:
        if delta.sample.logprobs:
            may_be_text = isinstance(self._block.first, Text) if self._block else not self._prepared.is_parsed
            if may_be_text or any(isinstance(event, Text) for event in delta.events):
                self._scored.append((delta.sample.token, delta.sample.logprobs))
        super().take(delta)

    def _on_begin(self) -> None:
        self._emit("response.created", response=self.reply())
        self._emit("response.in_progress", response=self.reply())

    def _on_open(self, block: Block) -> None:
        match block.first:
            case Text():
                item: Json = {"type": "message", "role": "assistant", "content": []}
            case Reasoning():
                item = {"type": "reasoning", "summary": [], "content": []}
            case CallStart(call_id, name):
                namespace, tool = self._tools.get(name, (None, None))
                is_custom = tool is not None and tool.type == "custom"
                item = (
                    {"type": "custom_tool_call", "input": ""}
                    if is_custom
                    else {"type": "function_call", "arguments": ""}
                )
                item |= {"call_id": call_id, "name": tool.name if tool else name}
                item |= {"namespace": namespace} if namespace else {}
        item_id = f"{_ID_PREFIXES[item['type']]}_{self.id.removeprefix('resp_')}_{len(self._output)}"
        self._output.append(item := {"id": item_id, **item, "status": "in_progress"})
        self._emit("response.output_item.added", output_index=len(self._output) - 1, item=item)
        if "content" in item:
            self._emit_for_item("content_part.added", content_index=0, part=self._part(block))

    def _on_grow(self, block: Block, piece: str) -> None:
        match self._output[-1]["type"]:
            case "message":
                logprobs, self._scored = self._formatter.for_chat(self._scored)["content"], []
                self._logprobs += logprobs
                self._emit_for_item("output_text.delta", content_index=0, delta=piece, logprobs=logprobs)
            case "reasoning":
                self._emit_for_item("reasoning_text.delta", content_index=0, delta=piece)
            case "function_call":
                self._emit_for_item("function_call_arguments.delta", delta=piece)

    def _on_close(self, block: Block) -> None:
        item = self._fill_item(block)
        match item["type"]:
            case "message":
                self._emit_for_item("output_text.done", content_index=0, text=block.text, logprobs=self._logprobs)
                self._scored, self._logprobs = [], []
            case "reasoning":
                self._emit_for_item("reasoning_text.done", content_index=0, text=block.text)
            case "function_call" if not block.is_cut:
                self._emit_for_item("function_call_arguments.done", name=item["name"], arguments=block.text)
            case "custom_tool_call" if not block.is_cut:
                self._emit_for_item("custom_tool_call_input.delta", delta=item["input"])
                self._emit_for_item("custom_tool_call_input.done", input=item["input"])
        if "content" in item:
            self._emit_for_item("content_part.done", content_index=0, part=item["content"][0])
        self._emit("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _on_ending(self, error: ApiError | None) -> None:
        if error:
            self.is_stored = False
            self._begin()
            self._error = error
            if self._block:
                self._block.is_cut = True
                self._fill_item(self._block)
            self._emit("error", code="server_error", message=error.message, param=None)
        reply = self.reply()
        self._emit(f"response.{reply['status']}", response=reply)

    def _fill_item(self, block: Block) -> Json:
        """Give the output's last item all that its block holds."""
        item = self._output[-1]
        item["status"] = "incomplete" if block.is_cut else "completed"
        if "content" in item:
            item["content"] = [self._part(block)]
        elif "arguments" in item:
            item["arguments"] = block.text
        elif not block.is_cut:  # a part of free text would look like all of it to a client that ignores the status
            item["input"] = custom_input(block.text)
        if item["type"] == "reasoning" and self._packs_thoughts:
            item["encrypted_content"] = pack_thought(block.text)
        return item

    def _part(self, block: Block) -> Json:
        if isinstance(block.first, Reasoning):
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self._logprobs}

    def _emit_for_item(self, name: str, /, **fields: object) -> None:
        self._emit(f"response.{name}", item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _emit(self, name: str, /, **fields: object) -> None:
        super()._emit(name, sequence_number=next(self._sequence_numbers), **fields)
