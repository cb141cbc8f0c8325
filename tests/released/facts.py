"""An interface as a set of facts, one to a line. Today's must include the release's, so only additions pass."""

import json
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")

_CONSTANTS = {"object", "owned_by", "role", "type", "finish_reason", "state", "code", "param"}
_KEYED_BY_TOKEN = {"top_logprobs", "prompt_logprobs"}


def assert_kept(name, today):
    released = set((FIXTURES / f"{name}.txt").read_text().splitlines())
    assert released
    lost = sorted(released - set(today))
    assert not lost, "true of the release, and no longer:\n" + "\n".join(lost)


def shape(path, value, field=None):
    """The type of each field of a JSON value, and the value too where clients compare it with a constant."""
    yield f"{path}: {type(value).__name__}"
    if isinstance(value, dict):
        by_token = field in _KEYED_BY_TOKEN and "token" not in value
        for key, child in value.items():
            yield from shape(f"{path}.{'TOKEN' if by_token else key}", child, key)
    elif isinstance(value, list):
        for child in value:
            yield from shape(f"{path}[]", child, field)
    elif field in _CONSTANTS:
        yield f"{path} = {json.dumps(value)}"


def leaves(path, value):
    """The value of each field of a JSON value."""
    if isinstance(value, dict) and value:
        for key, child in value.items():
            yield from leaves(f"{path}.{key}", child)
    elif isinstance(value, list) and value:
        for index, child in enumerate(value):
            yield from leaves(f"{path}[{index}]", child)
    else:
        yield f"{path} = {value.hex() if isinstance(value, bytes) else json.dumps(value)}"
