"""No call is lost, altered or invented, whatever slips and markup a model's text has."""

import datetime
import decimal
import enum
import json
from typing import Annotated, Any, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg.text.calls import Toolset, parse_object
from disagg.text.reader import Reader
from disagg.text.tools import FORMATS, choose_format
from tests.support.parsing import parse, parse_pieces

STRING = {"type": "string"}
SCHEMAS = {"look": {"properties": {"city": STRING}}, "save": {"properties": {"text": STRING, "path": STRING}}}
OSLO = '{"city": "Oslo"}'
LOOK = [["look", OSLO]]


def toolset(parser, schemas=SCHEMAS, **options):
    return Toolset(choose_format("", parser), schemas, **options)


def xml(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def glm(name, **values):
    parameters = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in values.items())
    return f"<tool_call>{name}{parameters}</tool_call>"


def spelt(parser, *calls):
    return choose_format("", parser).spelling.write(calls or LOOK)


def without_trigger(parser, text):
    return text.removeprefix(choose_format("", parser).trigger).lstrip()


XML, GLM = xml("look", city="Oslo"), glm("look", city="Oslo")
REGULAR = [
    ("hermes", XML),
    ("glm47", GLM),
    *((name, spelt(name)) for name in ("hermes", "mistral", "kimi_k2", "deepseek_v3")),
]
SLOPPY = [
    ("hermes", without_trigger("hermes", XML)),
    ("hermes", without_trigger("hermes", XML).removesuffix("\n</tool_call>")),
    ("hermes", without_trigger("hermes", spelt("hermes"))),
    ("hermes", f'{{\n  "arguments": {OSLO},\n  "name": "look"\n}}'),
    ("hermes", "<tool_call>{'name': 'look', 'arguments': {'city': 'Oslo'}}</tool_call>"),
    ("hermes", f'<tool_call>\n```json\n{{"name": "look", "arguments": {OSLO}}}\n```\n</tool_call>'),
    ("hermes", '<tool_call>{"name": "look", "city": "Oslo"}</tool_call>'),
    ("llama3_json", spelt("llama3_json")),
    ("llama3_json", f"<function=look>{OSLO}</function>"),
    ("mistral", f'[{{"name": "look", "arguments": {OSLO}}}]'),
    *((name, without_trigger(name, spelt(name))) for name in ("kimi_k2", "deepseek_v3", "deepseek_v31")),
]


@pytest.mark.parametrize(("parser", "call"), SLOPPY)
def test_a_sloppy_call_counts_only_if_it_is_complete_offered_and_last(parser, call):
    tools, text = toolset(parser), f"I'll check `it`.\n\n{call}"
    assert parse(text + "\n", tools) == ("", "I'll check `it`.", LOOK, False)
    assert parse(f"{text}\n{call}", tools).calls == LOOK * 2
    truncated = text[: text.index("Oslo") + 2]
    for other in (text + " is how it is done.", text.replace("look", "book"), truncated):
        assert parse(other, tools) == ("", other, [], False)
    assert parse(text, tools, is_cut=True) == ("", text, [], False)
    for options in ({"strict": frozenset(["look"])}, {"recovers": False}):
        assert parse(text, toolset(parser, **options)) == ("", text, [], False)


@pytest.mark.parametrize(("parser", "call"), REGULAR + SLOPPY)
def test_a_call_in_a_thought_counts_only_if_the_thought_is_never_closed(parser, call):
    tools, thought = toolset(parser), f"I need the weather.\n{call}"
    assert parse(thought, tools, "has_begun") == ("I need the weather.", "", LOOK, False)
    assert parse(f"<think>{thought}\n</think>", tools, "may_begin") == (thought, "", [], False)
    assert parse(f"{thought}</think>No need.", tools, "has_begun") == (thought, "No need.", [], False)
    assert parse(thought, tools, "has_begun", is_cut=True) == (thought, "", [], False)
    unsplit = f"So. <think>{thought}</think> No."
    assert parse(unsplit, tools, "may_begin") == ("", unsplit, [], False)
    unfinished = thought[: thought.index("Oslo")]
    assert parse(f"{unfinished}</think>So.", tools, "has_begun") == (unfinished.rstrip(), "So.", [], False)


@pytest.mark.parametrize(("parser", "call"), REGULAR + SLOPPY)
def test_a_call_in_a_quotation_or_a_code_fence_stays_text(parser, call):
    quoted = "> " + call.replace("\n", "\n> ")
    frames = [
        "```xml\n%s\n```",
        "So:\n~~~\n%s",
        "````\n```\n%s",
        "Write `%s`",
        'It said "%s',
        "It said “%s”.",
        "Say '%s'",
    ]
    for text in (*(frame % call for frame in frames), quoted, f"It said:\n> {call}", f'He wrote "do {call} now".'):
        if text.count("```") > 1 and "```json" in call:
            continue  # the call's own fence would close the one around it
        assert parse(text, toolset(parser)) == ("", text, [], False)


@pytest.mark.parametrize(("parser", "call"), REGULAR)
@pytest.mark.parametrize(
    "text",
    [
        "```\ncode\n```\n",
        "So: ```py\na\n\nb\n```\n",
        "> Hm.\n",
        "A stray ` here.",
        "A 5\" pipe, the '90s and `a`'s.",
        "{",
    ],
)
def test_a_call_after_closed_or_stray_marks_is_a_call(parser, call, text):
    assert parse(text + call, toolset(parser, strict=frozenset(["look"]))) == ("", text.rstrip(), LOOK, False)


@pytest.mark.parametrize(
    "text",
    [
        'The tool is {"name": "look"}',
        '{"name": "look", "description": "It looks.", "parameters": {"type": "object"}}',
        f'{{"example": {{"name": "look", "parameters": {OSLO}}}}}',
        "Begin with <tool_call> and then <function=look> to look.",
        "<tool_call>\n<function=look> is the tag.",
        f'For example:\n\n    {{"name": "look", "arguments": {OSLO}}}',
    ],
)
def test_text_that_only_resembles_a_call_stays_text(text):
    for call_format in FORMATS:
        assert parse(text, Toolset(call_format, SCHEMAS)) == ("", text, [], False)


@pytest.mark.parametrize(
    ("text", "calls", "content"),
    [
        (XML.removesuffix("\n</tool_call>") + "\n" + XML, LOOK * 2, ""),
        (XML.replace("</function>\n", ""), LOOK, ""),
        (XML.replace("</parameter>\n", ""), LOOK, ""),
        (XML.replace("\n</parameter>\n", "") + XML, LOOK * 2, ""),
        (f'<tool_call>{{"name": "look", "arguments": {OSLO}, }}</tool_call>', LOOK, ""),
        (XML + "\nThat is all.", LOOK, "That is all."),
        (f'<tool_call>{{"name": "look", "arguments": {OSLO}}}}}</tool_call>', LOOK, ""),
        (f'<tool_call>{{"name": "look", "arguments": {OSLO}</tool_call>', LOOK, ""),
        (f'<tool_call>{{"name": "look", "args": {OSLO}}} Wait.', LOOK, "Wait."),
        ("<tool_call>" + f'{{"name": "look", "arguments": {OSLO}}}\n' * 2 + "</tool_call>", LOOK * 2, ""),
        (
            f'<tool_call>[{{"name": "look", "arguments": {OSLO}}}, {{"name": "a"}}]</tool_call>',
            [*LOOK, ["a", "{}"]],
            "",
        ),
        (f'<tool_call>{{"name": "look", "arguments": {OSLO}, "days": 2}}', LOOK, ', "days": 2}'),
        (
            """<tool_call>{"name": "a", "arguments": {"b": "x\ny", 'c': [True, 'it\\'s "so"',],}}""",
            [["a", '{"b": "x\\ny", "c": [true, "it\'s \\"so\\""]}']],
            "",
        ),
    ],
)
def test_slips_within_a_tagged_call_lose_neither_the_call_nor_the_text_after_it(text, calls, content):
    assert parse(text, toolset("hermes")) == ("", content, calls, False)


@pytest.mark.parametrize(("parser", "write"), [("hermes", xml), ("glm47", glm)])
def test_a_value_may_hold_the_formats_own_markup(parser, write):
    example = write("save", text="a", path="b")
    values = [
        *(f"End it with {tag} and go on." for tag in ("</parameter>", "</arg_value>", "</function>", "</tool_call>")),
        *(
            f"a\n{tag}\nb"
            for tag in ("</parameter>", "</function>", "</tool_call>", "<parameter=path>", "<parameter=x>")
        ),
        *("</parameter>", "</arg_value>", "</tool_call>", "<parameter=path>", "<think>a</think>", "\n\n a \n", ""),
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "a</arg_value></tool_call>b",
        *(example, f"So:\n{example}\n{example}\nDone.", f"```\n{write('look', city='Oslo')}\n```"),
    ]
    for value in values:
        for arguments in ({"text": value, "path": "a.md"}, {"path": "a.md", "text": value}):
            reply = parse(write("save", **arguments) + "\n" + write("look", city="Oslo"), toolset(parser))
            assert [(name, json.loads(text)) for name, text in reply.calls] == [
                ("save", arguments),
                ("look", {"city": "Oslo"}),
            ]
            assert reply.content == ""


SCRAPS = ["</parameter>", "</function>", "</tool_call>", "<tool_call>", "<function=look>", "\n", "a", '"', "\\", "<"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(SCRAPS), max_size=6).map("".join))
def test_any_mixture_of_closing_tags_survives_in_a_value(value):
    ((_, arguments),) = parse(xml("save", text=f"{value}.", path="a"), toolset("hermes")).calls
    assert json.loads(arguments) == {"text": f"{value}.", "path": "a"}


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        *((each, each.spelling.write([("save", '{"text": "a}\\"", "path": {"b": [1]}}')])) for each in FORMATS),
        (choose_format("", "hermes"), xml("save", text="a\n</function>\nb", path="c", size=12)),
        (choose_format("", "glm47"), glm("save", text="a</tool_call>b", path="c", size=12)),
    ],
)
def test_a_call_that_is_cut_anywhere_is_whole_or_is_marked_and_invalid(call_format, text):
    tools = Toolset(call_format, SCHEMAS)
    (whole,), cut_calls = parse(text, tools).calls, 0
    for end in range(len(text)):
        reply = parse_pieces([text[:end]], tools, is_cut=True)
        if reply.cut_call:
            assert reply.calls[0][1] and parse_object(reply.calls[0][1]) is None, text[:end]
        else:
            said = text[:end].removesuffix("<|message_sep|>\n\n")  # with which GigaChat ends a plain turn too
            assert (reply.calls, reply.content) in (([whole], ""), ([], said)), text[:end]
        cut_calls += reply.cut_call
    assert cut_calls > 20


def test_a_reply_that_ends_within_a_value_is_cut_though_the_value_holds_closing_tags():
    for parser, text in (
        ("hermes", xml("save", text="a\n</function>\nb")),
        ("glm47", glm("save", text="a</tool_call>b")),
    ):
        assert parse(text[: text.rindex("b") + 1], toolset(parser)).cut_call


class Version(enum.StrEnum):
    OLD = "3.9"
    NEW = "3.10"


class Level(enum.IntEnum):
    LOW = 1


class Zip(pydantic.RootModel[str]):
    pass


class Node(pydantic.BaseModel):
    next: "Node | None" = None


class Order(pydantic.BaseModel):
    zip: Zip
    version: Version
    maybe_version: Version | None
    described: Annotated[Version, pydantic.Field(description="Which one.")]
    level: Level
    constant: Literal["12"]
    mixed: Literal["1", 2, "None", None]
    maybe_text: str | None
    text_or_count: int | str
    text_or_ratio: float | str
    text_or_list: str | list[int]
    price: decimal.Decimal
    day: datetime.date
    flag: bool | None
    pair: tuple[int, str]
    table: dict[str, float]
    node: Node | None
    anything: Any


ORDER = {"zip": "10115", "version": "3.10", "maybe_version": "3.10", "described": "3.9", "level": 1, "constant": "12"}
ORDER |= {"mixed": "1", "maybe_text": "true", "text_or_count": 7, "text_or_ratio": "3.10", "text_or_list": '{"a": 1}'}
ORDER |= {"price": "1.50", "day": "2020-01-02", "flag": True, "pair": [1, "2"], "table": {"a": 1e-9}}
ORDER |= {"node": {"next": None}, "anything": '"quoted"'}
OTHER_ORDER = ORDER | {"maybe_version": None, "mixed": 2, "maybe_text": None, "text_or_count": "1.5", "flag": None}
OTHER_ORDER |= {"text_or_ratio": 2.5, "text_or_list": [1], "node": None, "anything": [1.0, False], "zip": "[1]"}
# The forms that zod's converters write, for JSON Schema's draft 7 and for OpenAPI.
ZOD = {
    "properties": {
        "first": STRING,
        "same": {"$ref": "#/properties/first"},
        "defined": {"$ref": "#/definitions/a~1b"},
        "listed": {"type": ["string", "null"]},
        "nullable": {"type": "string", "nullable": True},
        "optional": {"anyOf": [{"not": {}}, STRING]},
        "both": {"allOf": [{"type": ["string", "number"]}, {"$ref": "#/properties/optional/anyOf/1"}]},
        "either": {"oneOf": [{"const": "1"}, {"type": "boolean"}]},
        "endless": {"anyOf": [{"$ref": "#/properties/endless"}, STRING]},
    },
    "additionalProperties": STRING,
    "definitions": {"a/b": STRING},
}
ZOD_VALUES = dict.fromkeys([*ZOD["properties"], "extra"], "1")


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        *((Order.model_json_schema(), values) for values in (ORDER, OTHER_ORDER, ORDER | {"mixed": "None"})),
        (ZOD, ZOD_VALUES),
        (ZOD, ZOD_VALUES | {"listed": None, "nullable": None, "either": False, "optional": "None"}),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"allOf": [{"properties": {"b": STRING}}]}}}, {"b": "2"}),
        (
            {"anyOf": [{"properties": {"a": STRING}}, {"properties": {"b": {"type": "integer"}}}]},
            {"a": "1", "b": 10**30},
        ),
        ({"patternProperties": {"^x": STRING}}, {"x1": "1"}),
    ],
)
def test_bare_values_get_the_types_that_their_schema_asks_for(schema, values):
    in_json = {key: each if isinstance(each, str) else json.dumps(each) for key, each in values.items()}
    in_python = {key: in_json[key] if isinstance(each, list | dict) else str(each) for key, each in values.items()}
    for parser, text in (("glm47", glm("f", **in_json)), ("hermes", xml("f", **in_python))):
        ((_, arguments),) = parse(text, toolset(parser, {"f": schema})).calls
        assert json.dumps(json.loads(arguments)) == json.dumps(values)


@pytest.mark.parametrize(
    ("parser", "start", "unit"),
    [
        ("hermes", "", "<function=look>\n<parameter=city>\na "),
        ("hermes", "", '{"arguments": ['),
        ("hermes", "a", " \n"),
        ("hermes", "<tool_call><function=save><parameter=text>", "\n</function>\n<parameter=path>\n</parameter>a"),
        ("mistral", "", '[TOOL_CALLS][{"arguments": {"a": '),
        ("llama3_json", "So ", spelt("llama3_json") + " "),
    ],
)
def test_the_text_that_is_read_again_stays_in_proportion_to_the_reply(monkeypatch, parser, start, unit):
    take, read = Reader.take, [0]

    def counting(self, count):
        read[0] += len(taken := take(self, count))
        return taken

    monkeypatch.setattr(Reader, "take", counting)
    monkeypatch.setattr("disagg.text.reader._FREE_CHARACTERS", 0)
    text = start + unit * 200 + "."
    parse_pieces([text[at : at + 5] for at in range(0, len(text), 5)], toolset(parser))
    assert len(text) <= read[0] < 15 * len(text)
