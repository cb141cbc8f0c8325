"""A tool's schema is the client's, so looking up a type in it takes bounded work however it is built."""

import cProfile

import pytest

from disagg.text.tools.value_types import Parameters

MANY = 30_000
SCHEMAS = {
    "references into a long list": {"anyOf": [{"$ref": f"#/list/{i}"} for i in range(MANY)]},
    "references to a large enum": {"anyOf": [{"$ref": "#/enum_of_all"}] * 1000},
    "a long intersection": {"allOf": [{"$ref": "#/enum_of_all"}] * MANY},
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_huge_schema_is_followed_only_so_far(name):
    targets = {"list": [{"type": "string"}] * MANY, "enum_of_all": {"enum": list(map(str, range(MANY)))}}
    with cProfile.Profile() as profile:
        value_type = Parameters({"properties": {"a": SCHEMAS[name]}} | targets).type_of("a")
    assert value_type.to_json("text") == '"text"' and sum(entry.callcount for entry in profile.getstats()) < 200_000


def test_a_large_enum_of_strings_keeps_digits_as_a_string_and_a_reference_may_index_a_list():
    properties = {"zip": {"enum": list(map(str, range(MANY)))}, "n": {"$ref": "#/list/1"}}
    parameters = Parameters({"properties": properties, "list": [{"type": "string"}, {"type": "integer"}]})
    assert [parameters.type_of(key).to_json("10115") for key in ("zip", "n")] == ['"10115"', "10115"]
