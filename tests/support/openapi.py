"""OpenAI's published schema, where the folder of public data is beside the checkout."""

import functools
import json
import os
from pathlib import Path

import jsonschema
import pytest

PATH = Path(os.environ.get("OPENAI_OPENAPI", Path(__file__).parents[3] / "shared/data/openai/openapi.json"))


def _with_nulls(node):
    """It marks some values in OpenAPI 3.0's way, which JSON Schema does not know."""
    if isinstance(node, list):
        return list(map(_with_nulls, node))
    if not isinstance(node, dict):
        return node
    converted = {key: _with_nulls(value) for key, value in node.items()}
    return {"anyOf": [converted, {"type": "null"}]} if node.get("nullable") is True else converted


@functools.cache
def validator(name):
    if not PATH.exists():
        pytest.skip("OpenAI's openapi.json is not at hand: set OPENAI_OPENAPI")
    schemas = json.loads(PATH.read_text())["components"]["schemas"]
    # It has no schema for a completion's chunks, which are replies but for these nulls.
    chunk = schemas["CompletionChunk"] = json.loads(json.dumps(schemas["CreateCompletionResponse"]))
    chunk["properties"]["choices"]["items"]["properties"]["finish_reason"]["nullable"] = True
    chunk["properties"]["usage"]["nullable"] = True
    root = {"$ref": f"#/components/schemas/{name}", "components": {"schemas": _with_nulls(schemas)}}
    return jsonschema.Draft202012Validator(root)
