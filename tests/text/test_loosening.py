"""A tool that is not strict gets a grammar, whatever its schema holds that llguidance cannot enforce."""

import json
import re
import warnings

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from disagg.text.calls import Toolset
from disagg.text.grammar import compose
from disagg.text.tokenizer import Tokenizer
from disagg.text.tools import llama
from tests.support.checkpoints import EOS, VOCAB, byte_tokenizer


@pytest.fixture(scope="module")
def accepts(tmp_path_factory):
    byte_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    tokenizer = Tokenizer(str(folder))
    theirs = tokenizer.for_llguidance(VOCAB, [EOS])

    def accepts(schema, arguments, strict=False):
        """Whether the grammar allows a call. Raises ValueError if it does not compile."""
        tools = Toolset(llama.FORMAT, {"f": schema}, required=True, strict=frozenset("f" * strict))
        matcher = LLMatcher(theirs, compose(tokenizer, None, tools, "never"), log_level=0)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        tokens = tokenizer.encode(llama.FORMAT.spelling.write([("f", json.dumps(arguments))]))
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    return accepts


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def text(pattern):
    return {"type": "string", "pattern": pattern}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        *(
            (text(pattern), "aa")
            for pattern in (r"^(?!\.)a+$", r"(?<=a)a", r"(a)\1", r"\baa\b", r"\Aaa\Z", "[^]", "(^a)?a")
        ),
        *((text(pattern), "aa") for pattern in ("[[a]", "a{,3}", r"a|\ud83d\ude00", "a|{b}", r"(?P<x>a)(?P=x)")),
        ({"type": "array", "items": {"anyOf": [record(pattern=text("(?=a)a")), {"type": "null"}]}}, [{"pattern": "a"}]),
        ({"type": "object", "patternProperties": {"^a": {}, "b$": {}}, "additionalProperties": False}, {"ab": 1}),
        ({"type": "object", "patternProperties": {"^(?!b)": {}}}, {"a": 1}),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 5),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 0.5),
        ({"type": "number", "multipleOf": 1e-12}, 1),
        ({"type": "array", "uniqueItems": True}, [1]),
        ({"allOf": [record(a={}), record(b={})]}, {"a": 1, "b": 2}),
    ],
    ids=lambda value: str(value)[-28:],
)
def test_what_cannot_be_enforced_is_skipped_unless_strict_and_the_rest_still_holds(accepts, schema, value):
    whole = record(odd={"$ref": "#/$defs/odd"}, code=text(r"^[A-Z\-]{2}\d$|^(?:no)$")) | {"$defs": {"odd": schema}}
    assert accepts(whole, {"odd": value, "code": "AB1"})
    for wrong in ({"odd": value, "code": "ab1"}, {"odd": True, "code": "AB1"}, {"code": "AB1"}):
        assert not accepts(whole, wrong)
    with pytest.raises(ValueError):
        accepts(whole, {}, strict=True)


def test_a_tool_may_be_given_the_arguments_that_its_schema_requires_or_declares_elsewhere(accepts):
    listed = {"properties": {"a": {}}}
    assert accepts(listed, {"a": 1}) and not accepts(listed, {"a": 1, "b": 2})
    for more in ({"required": ["b"]}, {"allOf": [{"properties": {"b": {}}, "required": ["b"]}]}):
        assert accepts(listed | more, {"a": 1, "b": 2})


ELEMENTS = [
    *"a^$|()[]{}*+?.-&~",
    "(?:",
    "(?=",
    "(?<!",
    "(?i)",
    "{2}",
    "{1,}",
    "[^",
    *(rf"\{each}" for each in "bdwZ1/<.]"),
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(ELEMENTS), max_size=6).map("".join))
def test_every_pattern_that_python_compiles_gives_a_grammar(accepts, pattern):
    with warnings.catch_warnings(action="ignore"):
        try:
            re.compile(pattern)
        except re.error:
            assume(False)
    assert accepts({"properties": {"a": text(pattern)}}, {})
