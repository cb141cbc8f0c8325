"""What a chat template cannot take, found out by rendering small conversations with it."""

import json
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from disagg.text.calls import CallFormat, Json

Render = Callable[[list[Json], list[Json] | None], str]  # takes messages and tools, and may raise anything

PROBE_TOOL_NAME = "lookup"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": PROBE_TOOL_NAME, "parameters": _PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _FUNCTION | {"description": "It looks."}}]
_PROBE_WORD = re.compile(r"Probe[A-Z][a-z]+")


@dataclass(frozen=True)
class Habits:
    """A demand or a loss is recorded only if the template takes the same content in another form."""

    needs_tool_list: bool  # even when there are no tools
    needs_descriptions: bool
    needs_text_arguments: bool
    needs_object_arguments: bool
    needs_null_beside_calls: bool
    drops_text_beside_calls: bool
    keeps_first_text: bool  # the exception to that, for the first message that has calls
    takes_one_call: bool
    drops_results: bool
    drops_stray_results: bool  # those that answer no call
    drops_system: bool
    drops_system_before_results: bool
    takes_one_system: bool
    drops_later_system: bool
    needs_user: bool
    needs_user_first: bool
    needs_alternation: bool
    needs_answer_after_results: bool  # before the next user message
    needs_assistant_text: bool
    numbers_calls_by_turn: bool  # and not through the whole conversation


def calling(*arguments: Any, content: str | None = "") -> Json:
    """An assistant message that calls the probe's tool with each of these arguments."""
    calls = [
        {"id": f"probe{index:04}", "type": "function", "function": {"name": PROBE_TOOL_NAME, "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def find_habits(render: Render, has_tools: bool, call_format: CallFormat) -> Habits:
    """Try a template. Every text in a probe is a word like `ProbeAsk`, which must be found in the prompt."""

    def prompt(turns: list[Json], tools: list[Json] | None) -> str:
        try:
            return render(*deepcopy((turns, tools)))
        except Exception:  # a template may raise anything
            return ""

    def say(role: str, word: str) -> Json:
        return {"role": role, "content": f"Probe{word}"}

    ask, answer, more = say("user", "Ask"), say("assistant", "Answer"), say("user", "More")
    rule, other_rule = say("system", "Rule"), say("system", "Other")
    needs_tool_list = not prompt([ask], None) and bool(prompt([ask], []))
    tools = PROBE_TOOLS if has_tools else [] if needs_tool_list else None
    listing = ["It looks."] if "It looks." in prompt([ask], tools) else []

    def shows(*turns: Json) -> bool:
        text = prompt(list(turns), tools)
        return all(word in text for word in (*_PROBE_WORD.findall(json.dumps(turns)), *listing))

    def calls_in(arguments: Any, content: str | None) -> str:
        text = prompt([ask, calling(arguments, content=content)], tools)
        return text if "ProbeValue" in text and "{'key'" not in text else ""

    def shows_aside(*before: Json) -> bool:
        text = prompt([*before, calling(second, content="ProbeAside"), result, answer, more], tools)
        return 0 <= text.find("ProbeAside") < text.find("ProbeSecond")

    # Of the ways to give a call, take the first that works, unless null content spares an empty message.
    value = {"key": "ProbeValue"}
    as_text = not (calls_in(value, "") or calls_in(value, None))
    arguments = json.dumps(value) if as_text else value
    with_empty, with_null = calls_in(arguments, ""), calls_in(arguments, None)
    needs_null = bool(with_null) and (not with_empty or len(with_null) < len(with_empty))
    blank = None if needs_null else ""
    call, result = calling(arguments, content=blank), say("tool", "Result") | {"tool_call_id": "probe0000"}
    second = json.loads(json.dumps(arguments).replace("ProbeValue", "ProbeSecond"))
    chats, loops = shows(ask, answer, more), shows(ask, call, result)

    # Llama's template puts the tools into whatever message comes second, and gives it to the user.
    is_demoted = has_tools and prompt([rule, other_rule, ask], tools) == prompt(
        [rule, say("user", "Other"), ask], tools
    )
    twice = prompt([ask, call, result, call], tools)
    ids = [call_format.call_id(PROBE_TOOL_NAME, index, "probe0000") for index in range(2)]
    return Habits(
        needs_tool_list=needs_tool_list,
        needs_descriptions=bool(listing) and not prompt([ask], [{"type": "function", "function": _FUNCTION}]),
        needs_text_arguments=as_text and bool(with_empty or with_null),
        needs_object_arguments=loops and not shows(ask, calling("ProbeBroken", content=blank), result),
        needs_null_beside_calls=needs_null,
        drops_text_beside_calls=loops and not (shows_aside(ask) and shows_aside(ask, call, result)),
        keeps_first_text=shows_aside(ask),
        takes_one_call=loops and not shows(ask, calling(arguments, second, content=blank), result, result),
        drops_results=chats and shows(ask, call) and not loops,
        drops_stray_results=loops and not shows(ask, result),
        drops_system=shows(ask) and not shows(rule, ask),
        drops_system_before_results=loops and not shows(rule, ask, call, result),
        takes_one_system=chats and (is_demoted or not shows(rule, other_rule, ask)),
        drops_later_system=chats and not shows(rule, ask, answer, other_rule, more),
        needs_user=shows(rule, ask) and not shows(rule),
        needs_user_first=(chats and not shows(answer, more)) or (loops and not shows(call, result, answer, more)),
        needs_alternation=chats and not (shows(ask, more) and shows(ask, answer, answer, more)),
        needs_answer_after_results=loops and not shows(ask, call, result, more),
        needs_assistant_text=chats and not shows(ask, {"role": "assistant", "content": ""}, more),
        numbers_calls_by_turn=twice.count(ids[0]) > 1 and ids[1] not in twice,
    )
