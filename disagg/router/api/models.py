"""OpenAI's routes for listing models."""

import time

from aiohttp import web

from disagg.router.api.dialect import Dialect
from disagg.router.api.openai.replies import render_error
from disagg.router.model import ServedModel

_STARTED = int(time.time())


async def _models(model: ServedModel, http: web.Request) -> web.Response:
    model.check_name(name := http.match_info.get("name"))
    entry = {"id": model.name, "object": "model", "created": _STARTED, "owned_by": "disagg"}
    entry["max_model_len"] = model.card.max_model_len
    return web.json_response(entry if name else {"object": "list", "data": [entry]})


DIALECT = Dialect(render_error, queries={("GET", "/v1/models"): _models, ("GET", "/v1/models/{name:.+}"): _models})
