"""A router, as `chat` and `status` see it. Calls block, so that Ctrl-C ends one and closes its connection."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import msgspec

from disagg.cli.display import printable
from disagg.config.errors import DisaggError

Shape = TypeVar("Shape")

_TIMEOUT_S = 10.0
_SILENCE_S = 600.0  # a reply may first wait in the queue


class ServerError(DisaggError):
    """A failed call to the router. `status` is the HTTP status, or 0 if there was none."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(printable(message))
        self.status = status


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _ErrorBody(msgspec.Struct):
    message: str


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None


class Choice(msgspec.Struct):
    delta: Delta
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class Chunk(msgspec.Struct):
    choices: list[Choice] = []
    usage: Usage | None = None
    error: _ErrorBody | None = None


@dataclass(frozen=True)
class Reply:
    """A streamed reply whose first token has arrived."""

    prefill_worker: str | None
    decode_worker: str | None
    times_s: dict[str, float]  # queue, prefill and handoff
    chunks: Iterator[Chunk]


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or re.search(r"[^!-~]|[?#@]", self.url):
            raise DisaggError(f"--url {url!r}: give http://HOST:PORT, with the path before /v1 if there is one")
        if api_key and not api_key.isprintable():
            raise DisaggError("--api-key holds a line break or a control character: give the key alone")
        self._api_key = api_key
        is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._opener = build_opener(ProxyHandler({} if is_local else None))

    def get(self, path: str, shape: type[Shape]) -> Shape:
        with self._open(path, None, _TIMEOUT_S) as response, self._reading(path):
            return msgspec.json.decode(response.read(), type=shape)

    def first_model(self) -> str:
        if not (models := self.get("/v1/models", _Models).data):
            raise ServerError(f"{self.url} lists no model: check --url")
        return models[0].id

    @contextmanager
    def chat(self, fields: dict[str, Any]) -> Iterator[Reply]:
        """Stream a chat completion. Leaving the block closes the connection, which stops the workers."""
        body = msgspec.json.encode(fields | {"stream": True, "stream_options": {"include_usage": True}})
        with self._open(path := "/v1/chat/completions", body, _SILENCE_S) as response:
            timings = re.findall(r"(\w+);dur=(\d+(?:\.\d+)?)", ", ".join(response.headers.get_all("Server-Timing", [])))
            yield Reply(
                response.headers["x-disagg-prefill"],
                response.headers["x-disagg-decode"],
                {name: float(ms) / 1e3 for name, ms in timings},
                self._chunks(path, response),
            )

    def _chunks(self, path: str, response: HTTPResponse) -> Iterator[Chunk]:
        with self._reading(path):
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if line[5:].strip() == b"[DONE]":
                    return
                if (chunk := msgspec.json.decode(line[5:], type=Chunk)).error:
                    raise ServerError(chunk.error.message)
                yield chunk
            raise ConnectionError

    def _open(self, path: str, body: bytes | None, timeout_s: float) -> HTTPResponse:
        request = Request(self.url + path, body, {"Content-Type": "application/json"} if body else {})
        if self._api_key:  # a header is written as Latin-1, and the router reads UTF-8
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}".encode().decode("latin-1"))
        try:
            return self._opener.open(request, timeout=timeout_s)
        except HTTPError as refusal:
            with refusal, self._reading(path):
                raise ServerError(self._explain(path, refusal.code, refusal.read()), refusal.code) from None
        except (OSError, HTTPException, UnicodeError) as error:
            cause = getattr(error, "reason", None) or error
            reason = getattr(cause, "strerror", None) or str(cause).strip()
            raise ServerError(f"cannot reach {self.url} ({reason}): start `disagg serve`, or change --url") from None

    def _explain(self, path: str, status: int, body: bytes) -> str:
        if status == 401:
            fault = "refused that API key: check" if self._api_key else "needs its API key: set"
            return f"{self.url} {fault} DISAGG_API_KEY or --api-key"
        try:
            error_body = msgspec.json.decode(body, type=Chunk).error
        except (ValueError, msgspec.DecodeError):
            error_body = None
        if error_body is None or (status == 404 and path != "/v1/chat/completions"):
            return f"{self.url}{path} answers {status}: check that --url names a router"
        return error_body.message

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException):
            raise ServerError(f"the connection to {self.url} was lost before its reply ended") from None
        except (ValueError, msgspec.DecodeError):
            raise ServerError(f"{self.url}{path} does not answer as a router does: check --url") from None
