"""One llguidance grammar for all that a reply may say: its reasoning, then an answer or tool calls."""

import json
import re
from collections.abc import Sequence

from llguidance import LLMatcher, grammar_from

from disagg.text.calls import Json, Toolset
from disagg.text.loosening import loosen
from disagg.text.thoughts import THINK, Thinking, ThoughtTags
from disagg.text.tokenizer import Tokenizer
from disagg.text.tools import MARKERS

MAX_GRAMMAR_BYTES = 2**20

_MOST_GBNF_WORK = 2**26  # rules times characters, to which the time to convert GBNF is proportional at worst
_ANY_TEXT = r"/(.|\n)*/"
_AT_MARKERS = re.compile(f"({'|'.join(map(re.escape, MARKERS))})")


def from_schema(schema: Json, whitespace: str | None = None, lenient: bool = False) -> Json:
    """The grammar for JSON that matches a schema.

    White space is fixed unless a pattern is given, because a model that may write any sometimes writes nothing else.
    """
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    options = {"whitespace_pattern": whitespace} if whitespace else spacing
    return {"json_schema": schema | {"x-guidance": options | {"lenient": lenient, "coerce_one_of": lenient}}}


def from_regex(pattern: str) -> Json:
    return {"lark_grammar": json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"][0]["lark_grammar"]}


def from_choices(choices: Sequence[str]) -> Json:
    return {"lark_grammar": "start: " + " | ".join(map(json.dumps, choices))}


def from_rules(text: str) -> Json:
    """The grammar for rules in Lark or GBNF. Raises ValueError for GBNF that cannot be parsed."""
    if text.count("::=") * len(text) > _MOST_GBNF_WORK:
        raise ValueError("it has too many rules for GBNF of its length: write it in Lark")
    return {"lark_grammar": grammar_from("grammar", text)}


def compose(
    tokenizer: Tokenizer, answer: Json | None, tools: Toolset | None, thinking: Thinking, tags: ThoughtTags = THINK
) -> str | None:
    """Join the grammars of reasoning, calls and the answer into one, or return None if the reply is unconstrained.

    Tools constrain nothing if all of them may be called, none has to be, and none is strict.
    """
    if answer is None and not (tools and (tools.required or tools.strict or tools.exclusive)):
        return None
    rules, parts, ways = _Rules(tokenizer), [], []
    if tools:
        ways.append(rules.calls(tools, after_text=answer is None and not tools.required))
        for index, (name, schema) in enumerate(tools.parameters.items()):
            parts.append(_arguments(schema, is_strict=name in tools.strict) | {"name": f"arguments{index}"})
    if answer and not (tools and tools.required):
        ways.append("@answer")
        parts.append(answer | {"name": "answer"})
    thought = "" if thinking == "never" else rules.text_through(tags.end, "thought") + r" /\s{1,4}/?"
    if thinking == "may_begin":
        thought = f"({rules.literal(tags.start)} {thought})?"
    start = "\n".join([f"start: {thought} ({' | '.join(ways)})", *rules.lines])
    return json.dumps({"grammars": [{"lark_grammar": start}, *parts]})


def _arguments(schema: Json, is_strict: bool) -> Json:
    """The grammar for a tool's arguments. If its schema lists all of them in one place, it may be given no others."""
    declared, required = schema.get("properties"), schema.get("required")
    lists_all = isinstance(declared, dict) and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    if isinstance(declared, dict) and isinstance(required, list):
        lists_all = lists_all and all(str(name) in declared for name in required)
    whole = {"type": "object"} | ({"additionalProperties": False} if lists_all or not schema else {}) | schema
    return from_schema(whole) if is_strict else from_schema(loosen(whole), lenient=True)


class _Rules:
    """Writes Lark rules. A marker that is a special token is written as its id, since no pattern matches one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._ids, self.lines = tokenizer.marker_ids, list[str]()

    def literal(self, text: str) -> str:
        segments = filter(None, _AT_MARKERS.split(text))
        return " ".join(f"<[{self._ids[each]}]>" if each in self._ids else json.dumps(each) for each in segments)

    def text_through(self, marker: str, rule: str) -> str:
        if marker in self._ids:
            return f"{_ANY_TEXT} {self.literal(marker)}"
        self.lines.append(f"{rule}[lazy]: {_ANY_TEXT} {self.literal(marker)}")
        return rule

    def calls(self, tools: Toolset, after_text: bool) -> str:
        """The rule for a reply's calls. With `after_text`, any text may come first, and the calls are optional."""
        form, trigger = tools.format.spelling, tools.format.trigger
        after_name = ('":" /[0-9]{1,6}/ ' if form.is_numbered else "") + self.literal(form.before_arguments)

        def call(lead: str) -> str:
            heads = [f"{self.literal(lead + name)} {after_name}" for name in tools.parameters]
            options = " | ".join(f"{head} @arguments{index}" for index, head in enumerate(heads))
            return f"({options}) {self.literal(form.after_arguments)}"

        lead = form.opening + form.before_name
        more = f"({call(form.between + form.before_name)})*" if tools.parallel else ""
        rest = f"{more} {self.literal(form.closing)}"
        if not after_text:
            return f"{call(lead)} {rest}"
        if not trigger:
            return rf"{call(lead)} {rest} | /\s*[^{{\s](.|\n)*/"
        return f"{self.text_through(trigger, 'preamble')} {call(lead[len(trigger) :])} {rest} | {_ANY_TEXT}"
