"""The shapes of OpenAI's replies, whole and streamed."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from disagg.protocol.sampling import FinishReason, Job, Logprobs, Sample
from disagg.router.bodies import Body
from disagg.text.tokenizer import Tokenizer

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"

_LEAST_LOGPROB = -9999.0  # JSON has no minus infinity
_encode = msgspec.json.Encoder().encode


def event(content: Json) -> bytes:
    return b"data: %b\n\n" % _encode(content)


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Piece(msgspec.Struct, gc=False):
    """One token of a reply, with the text that it made certain."""

    sample: Sample
    text: str
    finish_reason: FinishReason | None


class Reply(ABC):
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # whole, streamed

    def __init__(self, request_id: str, model: str, body: Body, job: Job, tokenizer: Tokenizer) -> None:
        self._body, self._prompt, self._tokenizer = body, job.prompt, tokenizer
        self._with_logprobs = job.params.logprobs is not None
        self._head = {
            "id": request_id,
            "object": self.objects[body.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._is_plain = not (self._with_logprobs or body.return_token_ids)
        self._around_text: tuple[bytes, bytes] | None = None
        self._tokens = 0
        self.cached_tokens = 0

    def whole(self, pieces: list[Piece]) -> bytes:
        return _encode(self._envelope(pieces) | {"usage": self._usage()})

    def chunk(self, piece: Piece) -> bytes:
        if not self._tokens or piece.finish_reason or not self._is_plain:
            return self._event(piece)
        # Between the first and the last, events differ in their text alone.
        if self._around_text is None:
            self._around_text = self._event(Piece(piece.sample, "\0", None)).rpartition(_encode("\0"))[::2]
        else:
            self._tokens += 1
        return _encode(piece.text).join(self._around_text)

    def _event(self, piece: Piece) -> bytes:
        content = self._envelope([piece])
        if self._body.stream_options.include_usage:
            content["usage"] = None
        return event(content)

    def ending(self) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self._usage()})
        return usage + DONE if self._body.stream_options.include_usage else DONE

    @abstractmethod
    def _text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, pieces: list[tuple[Piece, Logprobs]]) -> Json: ...

    @abstractmethod
    def _place_prompt_ids(self, envelope: Json) -> None: ...

    def _envelope(self, pieces: list[Piece]) -> Json:
        choice = {"index": 0, **self._text("".join([piece.text for piece in pieces])), "logprobs": None}
        choice["finish_reason"] = pieces[-1].finish_reason
        if self._with_logprobs:
            choice["logprobs"] = self._logprobs([(p, p.sample.logprobs) for p in pieces if p.sample.logprobs])
        envelope = self._head | {"choices": [choice]}
        if self._body.return_token_ids:
            choice["token_ids"] = [piece.sample.token for piece in pieces]
            if not self._tokens:
                self._place_prompt_ids(envelope)
        self._tokens += len(pieces)
        return envelope

    def _usage(self) -> Json:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._tokens,
            "total_tokens": len(self._prompt) + self._tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def _spell(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._tokenizer.spell(token)


class CompletionReply(Reply):
    id_prefix = "cmpl"
    objects = ("text_completion", "text_completion")
    _offset = 0

    def _text(self, text: str) -> Json:
        return {"text": text}

    def _place_prompt_ids(self, envelope: Json) -> None:
        envelope["choices"][0]["prompt_token_ids"] = self._prompt

    def _logprobs(self, pieces: list[tuple[Piece, Logprobs]]) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for piece, logprobs in pieces:
            spelling, chosen = self._spell(piece.sample.token), max(logprobs.chosen, _LEAST_LOGPROB)
            top: dict[str, float] = {}
            for token, value in logprobs.top:  # two tokens may read the same; the likelier stands
                top.setdefault(self._spell(token), max(value, _LEAST_LOGPROB))
            result["tokens"].append(spelling)
            result["token_logprobs"].append(chosen)
            result["top_logprobs"].append(top | {spelling: chosen})
            result["text_offset"].append(self._offset)
            self._offset += len(self._tokenizer.spell(piece.sample.token))
        return result


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def _text(self, text: str) -> Json:
        if not self._body.stream:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": {"content": text} if self._tokens else {"role": "assistant", "content": text}}

    def _place_prompt_ids(self, envelope: Json) -> None:
        envelope["prompt_token_ids"] = self._prompt

    def _logprobs(self, pieces: list[tuple[Piece, Logprobs]]) -> Json:
        content = [
            self._entry(piece.sample.token, logprobs.chosen) | {"top_logprobs": [self._entry(*t) for t in logprobs.top]}
            for piece, logprobs in pieces
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._tokenizer.spell(token)
        spelling = f"token_id:{token}" if self._body.return_tokens_as_token_ids else text
        # A token that is part of a character has no text to take its bytes from.
        raw = None if "\ufffd" in text else list(text.encode())
        return {"token": spelling, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": raw}
