"""The body of a request to the Messages API, restated as a chat completion."""

import json
import re
from typing import Annotated, Literal

from pydantic import Field

from disagg.config.errors import InvalidRequest
from disagg.router.api.as_chat import as_chat, function_tool
from disagg.router.api.body import Strict
from disagg.router.api.chat import ChatBody
from disagg.router.api.messages.content import Message, TextBlocks, chat_messages, tool_changes
from disagg.router.api.openai.bodies import MAX_MESSAGES, MAX_TOOLS, Body
from disagg.router.api.typed import ArgumentsSchema, ToolName, of_type
from disagg.text.calls import Json

# Claude Code opens its system prompt with this line. It differs between requests, so nothing after it would be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_OWN_TOOLS_ONLY = "this server has no built-in tools, so describe the tool with an input_schema or leave it out"


class _Tool(Strict):
    name: ToolName
    description: str | None = None
    input_schema: ArgumentsSchema
    input_examples: list[Json] = []
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False

    def as_chat(self) -> Json:
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) if examples else self.description
        return function_tool(self.name, description, self.input_schema, self.strict)


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice.name is required when its type is tool", "tool_choice")
        return {"function": {"name": self.name}}


class _Thinking(Strict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str = "summarized"


class _Format(Strict):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class _OutputConfig(Strict):
    effort: str | None = None
    format: _Format | None = None


class PromptBody(Body):
    """The fields that `count_tokens` has too. Marks of `cache_control` are ignored, since every prefix is cached."""

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: TextBlocks = []
    tools: Annotated[
        list[Annotated[_Tool, of_type("custom", default="custom", advice=_OWN_TOOLS_ONLY)]],
        Field(max_length=MAX_TOOLS),
    ] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the earlier name of `output_config.format`
    stop_sequences: Annotated[list[Annotated[str, Field(min_length=1, max_length=4096)]], Field(max_length=64)] = []
    chat_template_kwargs: Json = {}

    def as_chat(self, fields: Json) -> ChatBody:
        """Restate the body, which was parsed from `fields`."""
        for name in ("mcp_servers", "container"):
            if fields.get(name):
                raise InvalidRequest(f"{name} is not supported, since this server runs no tools: leave it out", name)
        messages, is_offered = self._chat_messages(), tool_changes(self.messages)
        thinks = self.thinking is None or self.thinking.type != "disabled"
        answer = self.output_config.format or self.output_format
        return as_chat(
            fields,
            messages=messages,
            continue_final_message=messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
            tools=[tool.as_chat() for tool in self.tools if is_offered.get(tool.name, not tool.defer_loading)],
            tool_choice=self.tool_choice.as_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort if thinks else "none",
            chat_template_kwargs=({"enable_thinking": thinks} if self.thinking else {}) | self.chat_template_kwargs,
            include_reasoning=thinks,
            response_format=answer
            and {"type": "json_schema", "json_schema": {"schema": answer.content, "strict": True}},
            stop=self.stop_sequences,
        )

    def _chat_messages(self) -> list[Json]:
        system = "\n".join(filter(None, (_BILLING_HEADER.sub("", block.text) for block in self.system)))
        messages = list(chat_messages(self.messages))
        if (
            messages
            and messages[-1]["role"] == "assistant"
            and not (messages[-1]["content"] or messages[-1]["tool_calls"])
        ):
            messages.pop()  # it has no text for the reply to go on with
        if not messages:
            raise InvalidRequest("messages must hold some text", "messages")
        return [{"role": "system", "content": system}, *messages] if system else messages


class MessagesBody(PromptBody):
    max_tokens: Annotated[int, Field(ge=1)]
