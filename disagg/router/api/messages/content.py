"""The messages of a request to the Messages API, and their content blocks, restated as chat messages."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from disagg.router.api.as_chat import assistant_message
from disagg.router.api.body import Strict
from disagg.router.api.thoughts import unpack_thought
from disagg.router.api.typed import of_type, or_string
from disagg.text.calls import Json

_OR_TEXT = or_string(lambda text: {"type": "text", "text": text})
_BY_TYPE = Field(discriminator="type")


class _Text(Strict):
    type: Literal["text"]
    text: str


class _Thinking(Strict):
    type: Literal["thinking", "redacted_thinking"]  # only Anthropic can read the second
    thinking: str = ""
    packed: Annotated[str, AfterValidator(unpack_thought)] = Field(default="", alias="signature")


class _ToolUse(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolReference(Strict):
    """What a client's own tool search has found."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


class _ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[_Text | _ToolReference, _BY_TYPE, of_type("text", "tool_reference")]], _OR_TEXT
    ] = []
    is_error: bool = False

    def as_chat(self) -> Json:
        text = "\n".join(block.text for block in self.content)
        # Chat templates have no place for a failure but the result's text.
        return {
            "role": "tool",
            "tool_call_id": self.tool_use_id,
            "content": f"Error: {text}" if self.is_error else text,
        }


class _ChangedTool(Strict):
    name: str


class _ToolChange(Strict):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[_ChangedTool, of_type("tool_reference")]


class _UserMessage(Strict):
    role: Literal["user"]
    content: Annotated[list[Annotated[_Text | _ToolResult, _BY_TYPE, of_type("text", "tool_result")]], _OR_TEXT]

    def as_chat(self) -> list[Json]:
        """A message for each result, and then one for the text, since a result must come right after its call."""
        results = [block.as_chat() for block in self.content if isinstance(block, _ToolResult)]
        texts = [block.text for block in self.content if isinstance(block, _Text)]
        return [*results, {"role": "user", "content": "\n".join(texts)}] if texts or not results else results


class _AssistantMessage(Strict):
    role: Literal["assistant"]
    content: Annotated[
        list[
            Annotated[
                _Text | _Thinking | _ToolUse, _BY_TYPE, of_type("text", "thinking", "redacted_thinking", "tool_use")
            ]
        ],
        _OR_TEXT,
    ]

    def as_chat(self) -> list[Json]:
        texts = [block.text for block in self.content if isinstance(block, _Text)]
        thoughts = [block.thinking or block.packed for block in self.content if isinstance(block, _Thinking)]
        calls = [(block.id, block.name, block.input) for block in self.content if isinstance(block, _ToolUse)]
        return [assistant_message(texts, thoughts, calls)]


class _SystemMessage(Strict):
    role: Literal["system"]
    content: Annotated[
        list[Annotated[_Text | _ToolChange, _BY_TYPE, of_type("text", "tool_addition", "tool_removal")]],
        _OR_TEXT,
    ]

    def as_chat(self) -> list[Json]:
        texts = [block.text for block in self.content if isinstance(block, _Text)]
        return [{"role": "system", "content": "\n".join(texts)}] if texts else []


Message = Annotated[_UserMessage | _AssistantMessage | _SystemMessage, Field(discriminator="role")]
TextBlocks = Annotated[list[Annotated[_Text, of_type("text")]], _OR_TEXT]


def chat_messages(messages: list[Message]) -> Iterator[Json]:
    """Restate the messages. As in Anthropic's API, several in a row with the same role are one turn."""
    for _, run in groupby(messages, key=lambda message: message.role):
        turn = list(run)
        yield from turn[0].model_copy(update={"content": [block for each in turn for block in each.content]}).as_chat()


def tool_changes(messages: list[Message]) -> dict[str, bool]:
    """For each tool that the messages have loaded or withdrawn, whether it is offered at their end."""
    offered: dict[str, bool] = {}
    for message in messages:
        for block in message.content:
            if isinstance(block, _ToolChange):
                offered[block.tool.name] = block.type == "tool_addition"
            elif isinstance(block, _ToolResult):
                offered |= {each.tool_name: True for each in block.content if isinstance(each, _ToolReference)}
    return offered
