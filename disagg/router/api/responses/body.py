"""The body of a request to the Responses API, restated as a chat completion."""

from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag

from disagg.config.errors import InvalidRequest
from disagg.router.api.as_chat import as_chat, request_of
from disagg.router.api.body import Strict
from disagg.router.api.openai.bodies import MAX_TOOLS, Body, TopLogprobs
from disagg.router.api.responses.items import Item, Items, chat_messages
from disagg.router.api.responses.tools import ChosenTools, Tool, chat_tools
from disagg.router.request import Request
from disagg.text.calls import Json

# Fields whose meaning is not honoured, each with what to do instead.
_UNSUPPORTED = {
    "background": "wait for the reply, or stream it",
    "conversation": "use previous_response_id, or send the whole conversation as input",
    "prompt": "send the prompt's text as instructions",
    "context_management": "compact the history in the client",
}

_MetadataKey = Annotated[str, Field(max_length=64)]
_MetadataValue = Annotated[str, Field(max_length=512)]


class _PlainFormat(Strict):
    type: Literal["text", "json_object"]


class _SchemaFormat(Strict):
    type: Literal["json_schema"]
    name: str = "answer"
    content: Json = Field(alias="schema")
    strict: bool | None = None


class _TextOptions(Strict):
    format: Annotated[_PlainFormat | _SchemaFormat, Field(discriminator="type")] = _PlainFormat(type="text")


class _ReasoningOptions(Strict):
    effort: str | None = None


class ResponsesBody(Body):
    input: Items = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    # The tags have a dash, which keeps them out of an error's path.
    tool_choice: Annotated[
        Annotated[Literal["none", "auto", "required"], Tag("a-mode")] | Annotated[ChosenTools, Tag("an-object")],
        Discriminator(lambda choice: "a-mode" if isinstance(choice, str) else "an-object"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    metadata: Annotated[dict[_MetadataKey, _MetadataValue], Field(max_length=16)] = {}

    @classmethod
    def parse(cls, fields: Json) -> Self:
        for name, advice in _UNSUPPORTED.items():
            if fields.get(name):
                raise InvalidRequest(f"{name} is not supported: {advice}", name)
        if fields.get("truncation") not in (None, "disabled"):
            raise InvalidRequest('truncation is not supported, other than "disabled": leave it out', "truncation")
        return super().parse(fields)

    def request(self, fields: Json, items: list[Item]) -> Request:
        """The request of this body, which was parsed from `fields`. `items` is its whole conversation."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := [*system, *chat_messages(items)]):
            raise InvalidRequest("input is required: give a string or a list of items", "input")
        answer = self.text.format.model_dump(by_alias=True)
        chat = as_chat(
            fields,
            messages=messages,
            tools=list(chat_tools(self.tools)),
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.as_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format={"type": answer["type"], "json_schema": answer if "schema" in answer else None},
            reasoning_effort=self.reasoning.effort,
            logprobs="message.output_text.logprobs" in self.include or self.top_logprobs > 0,
            top_logprobs=self.top_logprobs,
            stop=fields.get("stop"),
        )
        return request_of(chat, self.max_output_tokens, "text.format")

    def echo(self) -> Json:
        """The fields that a response repeats from its request."""
        nullable = {"instructions", "previous_response_id", "max_output_tokens", "reasoning"}
        others = {"tools", "tool_choice", "parallel_tool_calls", "text", "top_logprobs", "metadata"}
        return self.model_dump(include=nullable) | self.model_dump(include=others, by_alias=True, exclude_none=True)
