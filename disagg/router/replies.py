"""The shapes of OpenAI's replies. A whole reply is made as a stream's events are, from all its pieces at once."""

import secrets
import time
from abc import ABC, abstractmethod
from itertools import accumulate, groupby
from operator import attrgetter

import msgspec

from disagg.protocol.sampling import FinishReason, Logprobs, Sample
from disagg.router.bodies import ChatBody
from disagg.router.logprobs import Scored, Speller
from disagg.router.model import Order, Prompt
from disagg.text.calls import Json
from disagg.text.parser import Parser
from disagg.text.stream import Detokenizer
from disagg.text.tokenizer import Tokenizer

DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.Encoder().encode


def event(content: Json) -> bytes:
    return b"data: %b\n\n" % _encode(content)


class Piece(msgspec.Struct, gc=False):
    """One token of a choice, with the text that it made certain."""

    index: int
    sample: Sample
    text: str
    finish_reason: FinishReason | None


class _Writer(ABC):
    """Of one choice."""

    def __init__(self, order: Order, prompt: Prompt, scores: list[Logprobs], tokenizer: Tokenizer) -> None:
        self._order, self._body, self._prompt, self._scores = order, order.body, prompt, scores
        self._tokenizer, self._speller = tokenizer, Speller(tokenizer, order.body.return_tokens_as_token_ids)
        self.has_begun = False
        self.around_text: tuple[bytes, bytes] | None = None  # of an event that has nothing but text

    def write(self, pieces: list[Piece]) -> Json:
        index, finish_reason = pieces[0].index, pieces[-1].finish_reason
        if self._body.only_echoes:
            pieces, finish_reason = [], "length"
        choice: Json = {"index": index, "logprobs": None, "finish_reason": finish_reason}
        choice |= self._fields(pieces, "".join([piece.text for piece in pieces]), finish_reason)
        if self._body.return_token_ids:
            choice["token_ids"] = [piece.sample.token for piece in pieces]
        self.has_begun = True
        return choice

    def about_prompt(self) -> Json:
        fields: Json = {"prompt_token_ids": self._prompt.job.prompt} if self._body.return_token_ids else {}
        if (top := self._body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self._speller.for_prompt(self._scored_prompt(), top)
        return fields

    def _scored_prompt(self) -> list[Scored]:
        return list(zip(self._prompt.job.prompt, [None, *self._scores], strict=True))

    @abstractmethod
    def _fields(self, pieces: list[Piece], text: str, finish_reason: FinishReason | None) -> Json: ...


class _CompletionWriter(_Writer):
    _offset = 0

    def _fields(self, pieces: list[Piece], text: str, finish_reason: FinishReason | None) -> Json:
        fields: Json = {"text": text} if self.has_begun else {"text": self._prompt.echo + text} | self.about_prompt()
        if (top := self._body.top) is not None:
            scored: list[Scored] = [(piece.sample.token, piece.sample.logprobs) for piece in pieces]
            offsets = []
            if self._body.echo and not self.has_begun:
                scored, offsets, self._offset = self._scored_prompt() + scored, self._offsets(), len(self._prompt.echo)
            lengths = [len(self._tokenizer.spell(p.sample.token) if self._body.stop else p.text) for p in pieces]
            *starts, self._offset = accumulate(lengths, initial=self._offset)
            fields["logprobs"] = self._speller.for_completion(scored, offsets + starts, top)
        return fields

    def _offsets(self) -> list[int]:
        """Of the prompt's tokens in the echo, which lacks any that the tokenizer put before it."""
        tokens, echo = self._prompt.job.prompt, self._prompt.echo
        detokenizer = Detokenizer(self._tokenizer, [], skip_special_tokens=False, spoken=())
        *starts, end = accumulate([len(detokenizer.push(token)) for token in tokens], initial=0)
        return [max(start - max(end - len(echo), 0), 0) for start in starts]


class _ChatWriter(_Writer):
    _parser: Parser | None = None
    _calls = 0

    def _fields(self, pieces: list[Piece], text: str, finish_reason: FinishReason | None) -> Json:
        echo, fields = "" if self.has_begun else self._prompt.echo, dict[str, object]()
        said = self._parse(echo, text, finish_reason is not None) if self._order.is_parsed else {"content": echo + text}
        if self._body.stream:
            fields["delta"] = said
        else:
            fields["message"] = {"role": "assistant", "content": None if said else "", "refusal": None} | said
        if self._body.top is not None:
            fields["logprobs"] = self._speller.for_chat((p.sample.token, p.sample.logprobs) for p in pieces)
        if self._calls and finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        return fields

    def _parse(self, echo: str, text: str, last: bool) -> Json:
        assert isinstance(self._body, ChatBody)
        self._parser = self._parser or Parser(self._order.thinking, self._order.tools)
        said: Json = {"content": echo} if echo else {}
        calls: dict[int, Json] = {}
        for kind, words in self._parser.push(text, last):
            if kind == "name":
                function = {"name": words, "arguments": ""}
                calls[self._calls] = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
                self._calls += 1
            elif kind == "arguments":
                calls.setdefault(self._calls - 1, {"function": {"arguments": ""}})["function"]["arguments"] += words
            elif kind == "content" or self._body.include_reasoning:
                said[kind] = said.get(kind, "") + words
        if "reasoning" in said:
            said["reasoning_content"] = said["reasoning"]  # DeepSeek's name for it, and vLLM's former one
        if calls:
            said["tool_calls"] = [{"index": i} | call if self._body.stream else call for i, call in calls.items()]
        return said


class Reply:
    def __init__(self, model: str, order: Order, tokenizer: Tokenizer) -> None:
        self._body, self._is_chat = (body := order.body), isinstance(body, ChatBody)
        self.id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        kind = "chat.completion" + ".chunk" * body.stream if self._is_chat else "text_completion"
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._scores: list[list[Logprobs]] = [[] for _ in order.prompts]
        self._writers = [
            (_ChatWriter if self._is_chat else _CompletionWriter)(order, prompt, scores, tokenizer)
            for prompt, scores in zip(order.prompts, self._scores, strict=True)
            for _ in range(body.n)
        ]
        self._counts_along = body.stream_options.include_usage and body.stream_options.continuous_usage_stats
        self._is_plain = not (body.top is not None or body.return_token_ids or order.is_parsed or self._counts_along)
        self._is_parsed = order.is_parsed
        self.prompt_tokens = sum(len(prompt.job.prompt) for prompt in order.prompts)
        self._tokens = self._cached_tokens = 0

    def on_prefilled(self, prompt: int, cached_tokens: int, scores: list[Logprobs] | None) -> None:
        self._cached_tokens += cached_tokens
        self._scores[prompt] += scores or []

    def whole(self, pieces: list[Piece]) -> bytes:
        self._tokens = len(pieces)
        by_choice = groupby(sorted(pieces, key=attrgetter("index")), key=attrgetter("index"))
        choices = [self._writers[index].write(list(own)) for index, own in by_choice]
        about_prompt = self._writers[0].about_prompt() if self._is_chat else {}
        return _encode(self._head | {"choices": choices, "usage": self._usage()} | about_prompt)

    def opening(self) -> bytes:
        """Clients that join a chat's events expect its choices to appear in order."""
        delta = {"role": "assistant"} if self._is_parsed else {"role": "assistant", "content": ""}
        return b"".join(
            self._event(
                {"index": index, "delta": delta, "logprobs": None, "finish_reason": None},
                **({} if index else writer.about_prompt()),
            )
            for index, writer in enumerate(self._writers if self._is_chat else ())
        )

    def chunk(self, piece: Piece) -> bytes:
        self._tokens += 1
        writer = self._writers[piece.index]
        if not (self._is_plain and writer.has_begun) or piece.finish_reason:
            return self._event(writer.write([piece]))
        # Between the first and the last, events differ in their text alone.
        if writer.around_text is None:
            blank = self._event(writer.write([Piece(piece.index, piece.sample, "\0", None)]))
            writer.around_text = blank.rpartition(_encode("\0"))[::2]
        return _encode(piece.text).join(writer.around_text)

    def ending(self) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self._usage()})
        return usage + DONE if self._body.stream_options.include_usage else DONE

    def _event(self, choice: Json, **more: object) -> bytes:
        if self._body.stream_options.include_usage:
            more["usage"] = self._usage() if self._counts_along else None
        return event(self._head | {"choices": [choice]} | more)

    def _usage(self) -> Json:
        tokens = 0 if self._body.only_echoes else self._tokens
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": self.prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
