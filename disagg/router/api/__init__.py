"""The HTTP APIs that clients speak. To add one, write a file that defines a `Dialect`, and list it here."""

from disagg.config.settings import RouterSettings
from disagg.router.api import chat, completions, messages, models, responses, tokenize
from disagg.router.api.dialect import Dialect


def dialects_for(settings: RouterSettings) -> list[Dialect]:
    stateless = [each.DIALECT for each in (chat, completions, messages, models, tokenize)]
    return [*stateless, responses.dialect(settings.response_store, settings.response_store_ttl)]
