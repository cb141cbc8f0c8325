"""The input items of a request to the Responses API, restated as chat messages."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from disagg.router.api.as_chat import assistant_message
from disagg.router.api.body import Strict
from disagg.router.api.openai.bodies import MAX_MESSAGES
from disagg.router.api.responses.tools import custom_arguments, full_name
from disagg.router.api.thoughts import unpack_thought
from disagg.router.api.typed import of_type, or_string
from disagg.text.calls import Json

_PART_TYPES = ("input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text")


class _Part(Strict):
    type: str
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Parts = Annotated[
    list[Annotated[_Part, of_type(*_PART_TYPES)]],
    or_string(lambda text: {"type": "input_text", "text": text}),
]


def _joined(parts: list[_Part]) -> str:
    return "\n".join(part.text for part in parts)


def _intact(packed: str) -> str:
    unpack_thought(packed)
    return packed


class _Message(Strict):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts = []


class _Reasoning(Strict):
    type: Literal["reasoning"]
    content: _Parts = []
    encrypted_content: Annotated[str, AfterValidator(_intact)] = ""
    summary: _Parts = []

    @property
    def thought(self) -> str:
        return _joined(self.content) or unpack_thought(self.encrypted_content) or _joined(self.summary)


class _Call(Strict):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str


class _CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> str:
        return custom_arguments(self.input)


class _CallOutput(Strict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Parts


class ItemReference(Strict):
    """The id of an item in a stored response's output."""

    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    """A message and a reference may both leave out their type."""
    is_reference = isinstance(item, dict) and not item.get("type") and "id" in item and "role" not in item
    return item | {"type": "item_reference"} if is_reference else item


_CALL_TYPES = ("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")

Item = Annotated[
    _Message | _Reasoning | _FunctionCall | _CustomCall | _CallOutput | ItemReference,
    Field(discriminator="type"),
    of_type("message", "reasoning", *_CALL_TYPES, "item_reference", default="message"),
    BeforeValidator(_with_type),
]
Items = Annotated[
    list[Item],
    Field(max_length=MAX_MESSAGES),
    or_string(lambda text: {"role": "user", "content": text}),
]


def chat_messages(items: list[Item]) -> Iterator[Json]:
    """Restate items that hold no reference. The reasoning, text and calls of one reply become one message again."""
    turn: list[Item] = []  # the assistant's items since its last message was yielded
    for item in items:
        if turn and not _goes_on(turn[-1], item):
            yield _assistant_message(turn)
            turn = []
        if isinstance(item, _CallOutput):
            yield {"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)}
        elif isinstance(item, _Message) and item.role != "assistant":
            yield {"role": item.role, "content": _joined(item.content)}
        else:
            turn.append(item)
    if turn:
        yield _assistant_message(turn)


def _goes_on(last: Item, item: Item) -> bool:
    """Whether an item belongs to the same reply as the assistant's item before it."""
    if isinstance(item, _Message):
        return item.role == "assistant" and not isinstance(last, _Message)
    return isinstance(item, _Call) or (isinstance(item, _Reasoning) and not isinstance(last, _Message))


def _assistant_message(turn: list[Item]) -> Json:
    texts = [_joined(item.content) for item in turn if isinstance(item, _Message)]
    thoughts = [item.thought for item in turn if isinstance(item, _Reasoning)]
    calls = [item for item in turn if isinstance(item, _FunctionCall | _CustomCall)]
    return assistant_message(texts, thoughts, [(c.call_id, full_name(c.namespace, c.name), c.arguments) for c in calls])
