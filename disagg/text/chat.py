"""Turning conversations into prompts with the model's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from disagg.config.errors import DisaggError, InvalidRequest
from disagg.text.calls import DEEP_CALLS, END_THINK, FORMATS, HERMES, THINK, CallFormat, Json, Thinking, format_in
from disagg.text.tokenizer import Tokenizer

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
        guess = format_in(text) or (None if self._shows_tools or self._shows_calls else HERMES)
        # This is None if the template has a format that no parser here reads.
        self.call_format: CallFormat | None = FORMATS.get(call_parser, guess)
        self._reasons = END_THINK in text or THINK in text if reasoning_parser == "auto" else reasoning_parser != "none"

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: list[Json] | None = None,
        variables: Json | None = None,
        **options: Any,
    ) -> str:
        """Return the prompt for a conversation.

        `options` go to transformers' `apply_chat_template`. The arguments of earlier calls are given as JSON text.
        """
        if not (source := self._with_tools if tools else self._plain):
            advice = "use completions with a plain prompt, or start the server with --chat-template"
            raise InvalidRequest(f"this model has no chat template: {advice}", "messages")
        if reserved := _RESERVED & set(variables or ()):
            raise InvalidRequest(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        turns, call_format = [dict(message) for message in messages], self.call_format or HERMES
        if not self._shows_calls:
            turns = [_as_plain_turn(turn, call_format) for turn in turns]
        elif call_format.trigger == DEEP_CALLS:  # some of its templates show calls only where the content is null
            turns = [
                turn | {"content": turn.get("content") or None} if "tool_calls" in turn else turn for turn in turns
            ]
        if tools and not self._shows_tools:
            system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
            turns.insert(0, {"role": "system", "content": system + call_format.explain(tools)})
        options = {"add_generation_prompt": True, "tools": tools or None, **options, **(variables or {})}
        try:
            try:
                return self._tokenizer.apply_template(source, list(map(_with_parsed_arguments, turns)), **options)
            except TypeError:  # a few templates join the arguments to other text
                return self._tokenizer.apply_template(source, turns, **options)
        except Exception as error:  # a template may raise anything
            reason = str(error).partition("\n")[0]
            raise InvalidRequest(f"the model's chat template refused the messages: {reason}", "messages") from None

    def thinking(self, prompt: str, continued: str | None) -> Thinking:
        """Whether the reply to a prompt begins in reasoning, may do so, or cannot.

        `continued` is the message that the reply goes on with, if there is one.
        """
        if not self._reasons:
            return "never"
        if prompt.rstrip().endswith(THINK) or (continued and continued.rfind(THINK) > continued.rfind(END_THINK)):
            return "has_begun"
        return "never" if continued or prompt.rstrip().endswith(END_THINK) else "may_begin"


def _as_plain_turn(turn: Json, call_format: CallFormat) -> Json:
    """Rewrite a call or a tool's result as a plain turn, for a template that knows of neither."""
    if turn.get("role") == "tool":
        return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    if not (
        calls := [(call["function"]["name"], call["function"]["arguments"]) for call in turn.get("tool_calls", ())]
    ):
        return turn
    return {"role": turn["role"], "content": "\n".join(filter(None, [turn.get("content"), call_format.write(calls)]))}


def _with_parsed_arguments(turn: Json) -> Json:
    def parsed(function: Json) -> Json:
        try:
            return function | {"arguments": json.loads(function["arguments"] or "{}")}
        except (ValueError, TypeError, RecursionError):  # a model wrote them, and may be shown what it wrote
            return function

    if not turn.get("tool_calls"):
        return turn
    return turn | {"tool_calls": [call | {"function": parsed(call["function"])} for call in turn["tool_calls"]]}
