"""Reading a request's JSON body and checking it against a pydantic model, for any dialect."""

import asyncio
from collections.abc import Callable
from typing import Any, Self

import msgspec
from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from disagg.config.errors import InvalidRequest
from disagg.router.api.dialect import QueryHandler
from disagg.router.errors import ApiError
from disagg.router.model import ServedModel
from disagg.text.calls import Json

MAX_BODY_BYTES = 32 * 2**20
BODY_TIMEOUT_S = 30.0
MAX_JSON_DEPTH = 64


async def read_body(http: web.Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            return await http.read()
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_TIMEOUT_S:.0f} s") from None


def decode_object(raw: bytes) -> Json:
    try:
        fields = msgspec.json.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    if _is_too_deep(fields):
        raise InvalidRequest(f"the body is nested more than {MAX_JSON_DEPTH} deep")
    return fields


def json_query(answer: Callable[[ServedModel, Json], Json]) -> QueryHandler:
    """Make a route's handler from a function that answers one JSON object with another. It runs off the event loop."""

    async def handle(model: ServedModel, http: web.Request) -> web.Response:
        raw = await read_body(http)
        content = await asyncio.to_thread(lambda: msgspec.json.encode(answer(model, decode_object(raw))))
        return web.Response(body=content, content_type="application/json")

    return handle


def _is_too_deep(fields: Json) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_JSON_DEPTH):
        members = (parent.values() if type(parent) is dict else parent for parent in level)
        if not (level := [child for children in members for child in children if type(child) in (dict, list)]):
            return False
    return True


class Strict(BaseModel):
    """A JSON object whose fields are never coerced to another type, and in which null means unset."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, fields: Any) -> Any:
        return {key: each for key, each in fields.items() if each is not None} if isinstance(fields, dict) else fields

    @classmethod
    def parse(cls, fields: Json) -> Self:
        """Validate the fields, and raise `InvalidRequest` for the first that is wrong."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            # A union's members show in the path as type names, which mean nothing to a client.
            path = [str(part) for part in problem["loc"] if part != "str" and not {*"[-"} & {*str(part)}]
            reason = problem["msg"].removeprefix("Value error, ")
            raise InvalidRequest(f"{'.'.join(path)}: {reason}", path[0]) from None
