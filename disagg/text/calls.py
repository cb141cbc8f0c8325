"""The formats in which models write their tool calls and their reasoning."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
DEEP_CALLS, DEEP_CALL, DEEP_SEP, END_DEEP_CALL, END_DEEP_CALLS = (
    f"<\uff5ctool\u2581{name}\uff5c>"
    for name in ("calls\u2581begin", "call\u2581begin", "sep", "call\u2581end", "calls\u2581end")
)
# A tokenizer may count these as special tokens, which would otherwise be left out of the text.
MARKERS = (THINK, END_THINK, CALL, END_CALL, DEEP_CALLS, DEEP_CALL, DEEP_SEP, END_DEEP_CALL, END_DEEP_CALLS)

Thinking = Literal["never", "may_begin", "has_begun"]  # whether the model is reasoning at the start of its reply


class CallFormat(NamedTuple):
    trigger: str  # what the first call begins with, which is empty if calls are bare JSON
    before_name: str
    before_arguments: str
    after_arguments: str
    between: str
    opening: str = ""
    closing: str = ""

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """The text of some calls, each given as its name and its JSON arguments."""
        each = [f"{self.before_name}{name}{self.before_arguments}{text}{self.after_arguments}" for name, text in calls]
        return self.opening + self.between.join(each) + self.closing

    def explain(self, tools: list[Json]) -> str:
        """Describe the tools and this format, for a model whose chat template says nothing of tools."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.write([("NAME", '{"PARAMETER": VALUE}')])
        return f"These tools are at hand, one on each line:\n{listing}\n\nTo use one, write:\n{example}"


# Qwen3-Coder's XML has Hermes's outer tags, and is read by the same parser.
HERMES = CallFormat(CALL, CALL + '\n{"name": "', '", "arguments": ', "}\n" + END_CALL, "\n")
LLAMA = CallFormat("", '{"name": "', '", "parameters": ', "}", "; ")
DEEPSEEK_V3 = CallFormat(
    DEEP_CALLS,
    f"{DEEP_CALL}function{DEEP_SEP}",
    "\n```json\n",
    "\n```" + END_DEEP_CALL,
    "\n",
    DEEP_CALLS,
    END_DEEP_CALLS,
)
DEEPSEEK_V31 = CallFormat(DEEP_CALLS, DEEP_CALL, DEEP_SEP, END_DEEP_CALL, "", DEEP_CALLS, END_DEEP_CALLS)

FORMATS = {
    **dict.fromkeys(("hermes", "qwen3_coder", "qwen3_xml"), HERMES),
    **dict.fromkeys(("llama3_json", "llama4_json"), LLAMA),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
}


def format_in(template: str) -> CallFormat | None:
    """The format of calls that a chat template uses, or None if it is not one of those above."""
    if DEEP_CALLS in template:
        return DEEPSEEK_V3 if "```json" in template else DEEPSEEK_V31
    if CALL in template:
        return None if "<arg_key>" in template else HERMES  # GLM's calls have the same tags, and other contents
    return LLAMA if "<|start_header_id|>" in template and "ipython" in template else None


@dataclass(frozen=True)
class Toolset:
    """The calls that one reply may make."""

    format: CallFormat
    parameters: dict[str, Json]  # each tool's schema, by name
    required: bool = False
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # the tools whose schema must hold in full
    exclusive: bool = False  # the prompt shows other tools too, which may not be called
