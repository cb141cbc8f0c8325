"""Field types for the dialects whose bodies are lists of objects that each have a `type`."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from disagg.text.calls import Json

_MEDIA = ("image", "audio", "video", "file", "document")


def _of_an_object(schema: Json) -> Json:
    if schema.get("type", "object") != "object":
        raise ValueError('its type must be "object"')
    return schema


ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
ArgumentsSchema = Annotated[Json, AfterValidator(_of_an_object)]


def of_type(*supported: str, default: str | None = None, advice: str = "") -> BeforeValidator:
    """A validator that refuses an object of any other type by that type's name. An object with none gets `default`."""

    def check(value: Any) -> Json:
        if not isinstance(value, dict) or not isinstance(kind := value.get("type") or default, str):
            raise ValueError(f'give an object like {{"type": "{supported[0]}", ...}}')
        if kind in supported:
            return value | {"type": kind}
        usual = "this server reads only text" if any(word in kind for word in _MEDIA) else ""
        reason = advice or usual or f"give one of {', '.join(supported)}"
        raise ValueError(f"the type {kind[:64]!r} is not supported: {reason}")

    return BeforeValidator(check)


def or_string(wrap: Callable[[str], Json]) -> BeforeValidator:
    """A validator for a list that may also be given as a string, which `wrap` turns into the list's one member."""
    return BeforeValidator(lambda value: [wrap(value)] if isinstance(value, str) else value)
