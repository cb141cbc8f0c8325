"""The tools of a request to the Responses API, restated as the plain functions that chat templates know."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from pydantic import Field

from disagg.router.api.as_chat import function_tool
from disagg.router.api.body import Strict
from disagg.router.api.openai.bodies import MAX_TOOLS
from disagg.router.api.typed import ArgumentsSchema, ToolName, of_type
from disagg.text.calls import Json

_NO_HOSTED_TOOLS = "this server has no hosted or built-in tools, so turn that one off in the client"


class FunctionTool(Strict):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: ArgumentsSchema = {}
    strict: bool = False

    def as_chat(self) -> Json:
        return function_tool(self.name, self.description, self.parameters, self.strict)


class _TextInput(Strict):
    type: Literal["text"]


class _GrammarInput(Strict):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Strict):
    """A tool that takes free text. Open models know only functions, so it becomes one with a single string, `input`."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: Annotated[_TextInput | _GrammarInput, Field(discriminator="type")] = _TextInput(type="text")

    def as_chat(self) -> Json:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        match self.format:
            case _GrammarInput(syntax="regex", definition=pattern):
                text["pattern"] = f"^(?:{pattern})$"
            case _GrammarInput(definition=rules):  # it cannot be enforced through the escapes of a JSON string
                text["description"] += f" It must follow this Lark grammar:\n{rules}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return function_tool(self.name, self.description or None, parameters, strict="pattern" in text)


class _Namespace(Strict):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        list[Annotated[FunctionTool | CustomTool, Field(discriminator="type"), of_type("function", "custom")]],
        Field(max_length=MAX_TOOLS),
    ]


Tool = Annotated[
    FunctionTool | CustomTool | _Namespace,
    Field(discriminator="type"),
    of_type("function", "custom", "namespace", advice=_NO_HOSTED_TOOLS),
]


class _ChosenTool(Strict):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def as_chat(self) -> Json:
        return {"type": "function", "function": {"name": full_name(self.namespace, self.name)}}


class _AllowedTools(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        list[Annotated[_ChosenTool, of_type("function", "custom", advice=_NO_HOSTED_TOOLS)]],
        Field(min_length=1, max_length=MAX_TOOLS),
    ]

    def as_chat(self) -> Json:
        return {"allowed_tools": {"mode": self.mode, "tools": [tool.as_chat() for tool in self.tools]}}


ChosenTools = Annotated[
    _ChosenTool | _AllowedTools,
    Field(discriminator="type"),
    of_type("function", "custom", "allowed_tools", advice=_NO_HOSTED_TOOLS),
]


def full_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


def with_namespaces(tools: list[Tool]) -> Iterator[tuple[str | None, FunctionTool | CustomTool]]:
    """Each tool that can be called, with the name of its namespace."""
    for tool in tools:
        if isinstance(tool, _Namespace):
            yield from ((tool.name, member) for member in tool.tools)
        else:
            yield None, tool


def chat_tools(tools: list[Tool]) -> Iterator[Json]:
    for tool in tools:
        if not isinstance(tool, _Namespace):
            yield tool.as_chat()
            continue
        for index, member in enumerate(tool.tools):
            # The namespace is described once, with its first tool.
            description = "\n".join(filter(None, ["" if index else tool.description, member.description]))
            name = full_name(tool.name, member.name)
            yield member.model_copy(update={"name": name, "description": description}).as_chat()


def custom_arguments(text: str) -> str:
    """The arguments of the function that stands for a custom tool."""
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """The text that a call gives a custom tool. Arguments that are not one string are passed on as they are."""
    with suppress(ValueError, msgspec.DecodeError):
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
        return text
    return arguments
