"""Taking out of a tool's schema what llguidance would refuse, for tools that are not strict.

llguidance can skip a keyword that it does not know, but not a value that it cannot compile. A schema that is wrong in
itself is left as it is, so that its error reaches the client.
"""

import math
import re
from typing import Any

from disagg.text.calls import Json

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LARGEST_BOUND, _MOST_DIGITS_OF_A_STEP = 2**53, 9
# One element of a pattern: an escape, a repetition, the opening of a group or class, a set operator, or a character.
_ELEMENT = re.compile(r"\\[pP]\{\w+(?:=\w+)?\}|\\u\w{4}|\\.|\{\d+(?:,\d*)?\}|\(\?[<P]?.|\[\^?\]?|&&|--|~~|.", re.DOTALL)
_KNOWN_ESCAPE = re.compile(r"\\(?:[dDsSwWfnrtvx]|[pP]\{.*|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|[^\w<>]|_)", re.DOTALL)
_UNKNOWN_GROUP = re.compile(r"\(\?(?:[<P]?[=!]|[>(#])")


def loosen(schema: Any) -> Any:
    """A schema that allows all that this one does, and that a grammar can enforce."""
    if isinstance(schema, list):
        return [loosen(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            kept[keyword] = {name: loosen(each) for name, each in value.items()}
        elif _can_be_enforced(keyword, value):
            kept[keyword] = loosen(value) if keyword in _HOLD_SCHEMAS else value
    # llguidance wants patterns of which no two match the same name, which cannot be told from here.
    patterns = kept.get("patternProperties")
    if isinstance(patterns, dict) and (len(patterns) > 1 or not all(map(_is_plain_pattern, patterns))):
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)
    if isinstance(parts := kept.get("allOf"), list) and len(parts) > 1:
        # zod writes an intersection as closed objects, each of which forbids the others' properties.
        kept["allOf"] = [_opened(part) for part in parts]
    return kept


def _opened(schema: Any) -> Any:
    is_closed = isinstance(schema, dict) and schema.get("additionalProperties") is False
    return schema | {"additionalProperties": True} if is_closed else schema


def _can_be_enforced(keyword: str, value: Any) -> bool:
    if keyword == "pattern" and isinstance(value, str):
        return _is_plain_pattern(value)
    if keyword in _BOUNDS and isinstance(value, int | float):
        return abs(value) <= _LARGEST_BOUND
    if keyword == "multipleOf" and isinstance(value, int | float) and value > 0:
        return abs(math.log10(value)) < _MOST_DIGITS_OF_A_STEP and len(str(value)) <= _MOST_DIGITS_OF_A_STEP
    return True


def _is_plain_pattern(pattern: str) -> bool:
    """Whether a pattern keeps to what JavaScript, Python and llguidance read alike, and has no look-around."""
    elements, depth, in_class = _ELEMENT.findall(pattern), 0, False
    for before, element, after in zip(["|", *elements], elements, [*elements[1:], "|"], strict=False):
        if element.startswith("\\"):
            is_plain = bool(_KNOWN_ESCAPE.fullmatch(element))
        elif in_class:
            is_plain, in_class = "[" not in element and element not in ("&&", "--", "~~"), "]" not in element
        elif element.startswith("["):
            is_plain, in_class = not element.endswith("]"), True
        elif element in ("^", "$"):  # an anchor is understood only at an end of the whole text
            is_plain = not depth and (before if element == "^" else after) == "|"
        else:
            is_plain = element != "{" and not _UNKNOWN_GROUP.match(element)
            depth += element.startswith("(") - (element == ")")
        if not is_plain:
            return False
    return True
