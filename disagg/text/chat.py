"""Turning conversations into prompts with the model's chat template."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from disagg.config.errors import DisaggError, InvalidRequest
from disagg.text import history
from disagg.text.calls import CallFormat, Json, Toolset
from disagg.text.habits import PROBE_TOOL_NAME, PROBE_TOOLS, Habits, calling, find_habits
from disagg.text.parser import Parser
from disagg.text.sandbox import sandboxed
from disagg.text.thoughts import Thinking, choose_tags
from disagg.text.tokenizer import Tokenizer
from disagg.text.tools import choose_format, hermes

# Arguments of transformers' call, and not variables of a template.
_RESERVED = {
    *("conversation", "conversations", "messages", "tools", "documents", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict"),
    *("return_assistant_tokens_mask", "tokenizer_kwargs", "self"),
}


def read_template(given: str) -> str:
    """Read and check the value of `--chat-template`, which is either a file or the template itself."""
    try:
        source = given if "{" in given else Path(given).expanduser().read_text(encoding="utf-8-sig")
        _compile_jinja_template(source)
    except (OSError, UnicodeDecodeError, TemplateError) as error:
        line = f"line {error.lineno}: " if hasattr(error, "lineno") else ""
        advice = "give a file of Jinja in UTF-8, or the template itself"
        raise DisaggError(f"--chat-template could not be read ({line}{error}): {advice}") from None
    if "messages" not in source:
        raise DisaggError("--chat-template makes no use of `messages`, so it is no chat template")
    return source


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, source: str | None = None, call_parser: str = "auto", reasoning_parser: str = "auto"
    ) -> None:
        self._tokenizer = tokenizer
        self._plain, self._with_tools = (source, source) if source else tokenizer.chat_templates
        text = self._with_tools or ""
        self._shows_tools = re.search(r"\{[{%][^}]*\btools\b", text) is not None
        self._shows_calls = "tool_calls" in text
        knows_tools = self._shows_tools or self._shows_calls
        # This is None if the template has a format that no parser here reads.
        self.call_format = choose_format(text, call_parser) or (None if knows_tools else hermes.FORMAT)
        self.thought_tags = choose_tags(text, reasoning_parser)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: list[Json] | None = None,
        variables: Json | None = None,
        **options: Any,
    ) -> str:
        """Return the prompt for a conversation.

        `options` are those of transformers' `apply_chat_template`.
        The arguments of earlier calls are given as JSON text.
        """
        if not (source := self._with_tools if tools else self._plain):
            advice = "use completions with a plain prompt, or start the server with --chat-template"
            raise InvalidRequest(f"this model has no chat template: {advice}", "messages")
        if reserved := _RESERVED & set(variables or ()):
            raise InvalidRequest(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        options = {"add_generation_prompt": True, **options, **(variables or {})}
        try:
            return self._render(source, history.tidy(messages), tools or [], options)
        except Exception as error:  # a template may raise anything
            reason = str(error).partition("\n")[0]
            raise InvalidRequest(f"the model's chat template refused the messages: {reason}", "messages") from None

    def thinking(self, prompt: str, continued: str | None) -> Thinking:
        """Whether the reply to a prompt begins in reasoning, may do so, or cannot.

        `continued` is the message that the reply goes on with, if there is one.
        """
        if self.thought_tags is None:
            return "never"
        start, end = self.thought_tags
        if prompt.rstrip().endswith(start) or (continued and continued.rfind(start) > continued.rfind(end)):
            return "has_begun"
        return "never" if continued or prompt.rstrip().endswith(end) else "may_begin"

    def call_problem(self) -> str | None:
        """A warning for the operator if the template has tool calls that the chosen parser does not read."""
        advice = "name the model's format with --tool-call-parser, or give another --chat-template"
        if self.call_format is None:
            return f"no parser reads the tool calls of this chat template, so tool_choice auto is refused: {advice}"
        turns = [{"role": "user", "content": "Look."}, calling('{"key": "ProbeValue"}')]
        try:
            prompt = self.render(turns, PROBE_TOOLS, add_generation_prompt=False)
        except InvalidRequest:  # it may need variables that only a request has, and then that request gets the error
            return None
        tools = Toolset(self.call_format, {PROBE_TOOL_NAME: {}})
        start = prompt.rfind(tools.format.trigger or tools.format.spelling.before_name, 0, prompt.rfind("ProbeValue"))
        parts = Parser("never", tools).push(prompt[start:], last=True)
        if "ProbeValue" in "".join(part.text for part in parts if part.kind == "arguments"):
            return None
        parser = tools.format.parsers[0]
        return f"the {parser} parser does not read this chat template's tool calls, so they may stay text: {advice}"

    def _render(self, source: str, turns: list[Json], tools: list[Json], options: Json) -> str:
        call_format = self.call_format or hermes.FORMAT
        habits = _habits(self._tokenizer, source, bool(tools), call_format)
        if not self._shows_calls:
            turns = history.without_tool_turns(turns, call_format)
        if tools and not self._shows_tools:
            turns = history.with_instructions(turns, _explain(tools, call_format))
        if habits.needs_descriptions:
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        turns = history.fit(turns, habits, call_format, bool(tools))
        listed = tools if tools or habits.needs_tool_list else None
        apply = partial(_apply, self._tokenizer, source, tools=listed, options=options)
        if not (habits.drops_text_beside_calls and habits.needs_alternation):
            return apply(turns)
        # Such a template has no place for what the model said before its calls, not even a message of its own. So
        # the first call is marked, and the text is put into the prompt where the model wrote it.
        mark, speakers = secrets.token_hex(8), [turn for turn in turns if "tool_calls" in turn and turn["content"]]
        for turn in speakers:
            function = turn["tool_calls"][0]["function"]
            function["name"] = mark + function["name"]
        *pieces, last = apply(turns).split(mark)
        for index, turn in enumerate(speakers):
            if (start := pieces[index].rfind(call_format.trigger or call_format.spelling.before_name)) < 0:
                raise ValueError("it has no place for an assistant's text beside tool calls")
            pieces[index] = pieces[index][:start] + history.text_of(turn) + pieces[index][start:]
        return "".join(pieces) + last


def _apply(tokenizer: Tokenizer, source: str, turns: list[Json], tools: list[Json] | None, options: Json) -> str:
    with sandboxed(source):
        return tokenizer.apply_template(source, turns, tools=tools, **options)


@lru_cache(maxsize=8)
def _habits(tokenizer: Tokenizer, source: str, has_tools: bool, call_format: CallFormat) -> Habits:
    return find_habits(partial(_apply, tokenizer, source, options={}), has_tools, call_format)


def _explain(tools: list[Json], call_format: CallFormat) -> str:
    """Describe the tools and the format of calls, for a model whose chat template says nothing of tools."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = call_format.spelling.write([("NAME", '{"PARAMETER": VALUE}')])
    return f"These tools are at hand, one on each line:\n{listing}\n\nTo use one, write:\n{example}"
