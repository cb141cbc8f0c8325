"""OpenAI's Completions API, with vLLM's additions."""

from functools import partial
from itertools import accumulate
from typing import Any

from pydantic import field_validator

from disagg.config.errors import InvalidRequest
from disagg.router.api.dialect import Dialect, ParsedRequest
from disagg.router.api.json_limits import decode_object
from disagg.router.api.openai.bodies import SamplingBody, TopLogprobs
from disagg.router.api.openai.replies import ChoicesRenderer, render_error, text_of
from disagg.router.events import Delta, Event
from disagg.router.model import PreparedRequest
from disagg.text.calls import Json
from disagg.text.stream import Detokenizer

MAX_CHOICES = 1024  # of all the prompts together


class CompletionBody(SamplingBody):
    prompt: list[str | list[int]]
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        def is_one(prompt: Any) -> bool:
            return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(t) is int for t in prompt))

        if is_one(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_one, prompt)):
            return prompt
        raise ValueError("give a string or a list of token ids, or a list of such prompts")


def parse(raw: bytes) -> ParsedRequest:
    body = CompletionBody.parse(decode_object(raw, "prompt"))
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise InvalidRequest(f"the number of prompts, times n, may be at most {MAX_CHOICES}", "prompt")
    wanted = [top for top in (body.prompt_logprobs, body.logprobs if body.echo else None) if top is not None]
    more: Json = {"prompt_logprobs_field": "logprobs"} if body.prompt_logprobs is None else {}
    more |= {"default_max_tokens": 16, "repeats_prompt": body.echo or body.return_token_ids}
    request = body.request(body.prompt, body.logprobs, max(wanted, default=None), **more)
    return request, partial(_Renderer, body)


class _Renderer(ChoicesRenderer):
    def __init__(self, body: CompletionBody, prepared: PreparedRequest) -> None:
        super().__init__(body, prepared, "cmpl", "text_completion")
        self._tokenizer, echoed = prepared.model.tokenizer, body.prompt if body.echo else [""] * len(body.prompt)
        self._echoes = [each if isinstance(each, str) else self._tokenizer.decode(each) for each in echoed]
        self._offsets: dict[int, int] = {}  # by choice: where in its text the next token begins

    def _content(self, index: int, deltas: list[Delta], events: list[Event]) -> Json:
        prompt, text, is_first = index // self._body.n, text_of(events), index not in self._begun
        fields: Json = (
            {"text": self._echoes[prompt] + text} | self._about_prompt(prompt) if is_first else {"text": text}
        )
        if self._top is not None:
            scored = [(delta.sample.token, delta.sample.logprobs) for delta in deltas]
            # A stop string holds text back, so that a token's events may not be its own text.
            texts = [self._tokenizer.spell(d.sample.token) if self._body.stop else text_of(d.events) for d in deltas]
            start = self._offsets.get(index, len(self._echoes[prompt]))
            *offsets, self._offsets[index] = accumulate(map(len, texts), initial=start)
            if self._body.echo and is_first:
                scored, offsets = self._scored_prompt(prompt) + scored, self._echo_offsets(prompt) + offsets
            fields["logprobs"] = self._logprobs.for_completion(scored, offsets, self._top)
        return fields

    def _echo_offsets(self, prompt: int) -> list[int]:
        """Where each of a prompt's tokens begins in its echo, which lacks any that the tokenizer put before it."""
        tokens, echo = self._prepared.prompts[prompt].job.prompt, self._echoes[prompt]
        detokenizer = Detokenizer(self._tokenizer, [], skip_special_tokens=False, kept_tokens=())
        *starts, end = accumulate([len(detokenizer.push(token)) for token in tokens], initial=0)
        return [max(start - max(end - len(echo), 0), 0) for start in starts]


DIALECT = Dialect(render_error, parsers={"/v1/completions": parse})
