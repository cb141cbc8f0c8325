"""Decoding a client's JSON only once its cost is known to be bounded.

A decoder holds the interpreter's lock until it is done, and each value takes tens of bytes however short its text is.
So the values are counted first, a slice of the text at a time.
"""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec

from disagg.config.errors import InvalidRequest
from disagg.router.request import MAX_REQUEST_TOKENS
from disagg.text.calls import Json

MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 2**18

_SLICE_BYTES = 2**18
# Converting a number takes time that grows with the square of its length, so every 40 digits count as many values.
_LONG_NUMBER, _LONG_NUMBER_VALUES = b"0" * 40, 64
_ALIKE = bytes.maketrans(b"{123456789", b"[000000000")
_IRRELEVANT = bytes(set(range(256)) - set(b'",:[{0123456789'))


def decode_object(raw: bytes, tokens_field: str | None = None) -> Json:
    """Decode a body. The token ids in `tokens_field` have a limit of their own, which is higher."""
    try:
        is_small = _count(raw, MAX_JSON_VALUES) <= MAX_JSON_VALUES
        fields = msgspec.json.decode(raw) if is_small else _decode_mostly_tokens(raw, tokens_field)
    except InvalidRequest:
        raise
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    if _is_too_deep(fields):
        raise InvalidRequest(f"the body is nested more than {MAX_JSON_DEPTH} deep")
    return fields


def check_values(texts: Iterable[bytes], what: str, param: str | None) -> None:
    """Refuse further JSON, such as that within a body's strings, if it has more values than a body may."""
    left = MAX_JSON_VALUES
    for text in texts:
        if (left := left - _count(text, left)) < 0:
            raise InvalidRequest(f"{what} may hold at most {MAX_JSON_VALUES} JSON values", param)


def _structure(raw: bytes) -> Iterable[bytes]:
    """For each slice, what lies outside strings: commas, colons, `[` for an array or object, and `0` for a digit."""
    in_string, backslash = 0, b""
    for start in range(0, len(raw), _SLICE_BYTES):
        piece = (backslash + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        backslash = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(_ALIKE, _IRRELEVANT).split(b'"')
        yield b'"'.join(parts[in_string::2])
        in_string ^= (len(parts) - 1) % 2


def _count(raw: bytes, most: int, marks: bytes = b",[") -> int:
    """Count these marks outside strings, until there are more than `most`. A value has one comma or bracket."""
    count = 0
    for piece in _structure(raw):
        count += sum(map(piece.count, marks)) + _LONG_NUMBER_VALUES * piece.count(_LONG_NUMBER)
        if count > most:
            break
    return count


def _decode_mostly_tokens(raw: bytes, field: str | None) -> Json:
    most = MAX_REQUEST_TOKENS + MAX_JSON_VALUES
    if field and _count(raw, MAX_JSON_VALUES, b'":[') <= MAX_JSON_VALUES and (values := _count(raw, most)) <= most:
        fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
        ids = bytes(fields.pop(field, b"null"))
        if values - _count(ids, most) <= MAX_JSON_VALUES:
            # A Python function for each number lets other threads run meanwhile, and equal ids share one object.
            number = lru_cache(2**18)(int)
            tokens = json.loads(ids, parse_int=lambda text: number(text), parse_float=lambda text: float(text))
            return {name: msgspec.json.decode(value) for name, value in fields.items()} | {field: tokens}
    apart = f", apart from {MAX_REQUEST_TOKENS} token ids in {field}" if field else ""
    raise InvalidRequest(f"the body may hold at most {MAX_JSON_VALUES} JSON values{apart}")


def _is_too_deep(fields: Json) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_JSON_DEPTH):
        members = (parent.values() if type(parent) is dict else parent for parent in level)
        if not (level := [child for children in members for child in children if type(child) in (dict, list)]):
            return False
    return True
