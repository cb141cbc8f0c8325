"""A reply's text, a token at a time."""

from collections.abc import Sequence

from disagg.protocol.sampling import FinishReason, Job
from disagg.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what bytes that are not a whole character decode to
_CONTEXT_TOKENS = 4
_MOST_HELD_TOKENS = 64  # so many without a whole character at their end are noise, not a character on its way


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after those before it, and the growth is new."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._held: list[int] = []
        self._context_text: str | None = None  # until it is needed
        self._follows_whole_text = False  # so that most tokens need no decoding
        # A character is at most four bytes, so one of these tails starts on a whole one.
        for length in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4):
            self._context = prompt[-length:]
            if not tokenizer.decode(self._context, self._skip).startswith(_BROKEN):
                break

    def push(self, token: int) -> str:
        if self._follows_whole_text and (text := self._tokenizer.own_text(token)):
            self._context, self._context_text = [token], None
            return text
        if self._tokenizer.is_silent(token, self._skip):
            return ""
        self._held.append(token)
        self._follows_whole_text = False
        text = self.peek()
        if text.endswith(_BROKEN) and len(self._held) < _MOST_HELD_TOKENS:
            return ""
        self._context, self._context_text = self._held, None
        self._held, self._follows_whole_text = [], bool(text) and self._tokenizer.own_text(token) == text
        return text

    def peek(self) -> str:
        """The text of the tokens that are held back."""
        if self._context_text is None:
            self._context_text = self._tokenizer.decode(self._context, self._skip)
        return self._tokenizer.decode(self._context + self._held, self._skip)[len(self._context_text) :]


class StopStrings:
    """Lets text through until a stop string, holding back whatever may turn out to begin one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._held = ""

    def push(self, text: str, armed: bool, last: bool) -> tuple[str, bool]:
        """The text to send, and whether a stop string ended it."""
        old, text = len(self._held), self._held + text
        # The first to be complete wins, so that the result does not depend on where tokens end.
        found = [
            (start + len(stop), start)
            for stop in (self._stops if armed else ())
            if (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start = min(found)
            return text[: end if self._include_stop else start], True
        cut = len(text) if last else min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut], False


def _possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)


class TextStream:
    def __init__(self, tokenizer: Tokenizer, job: Job) -> None:
        self._params = params = job.params
        self._detokenizer = Detokenizer(tokenizer, job.prompt, params.skip_special_tokens)
        self._stops = StopStrings(params.stop_strings, params.include_stop_str_in_output) if params.stop else None
        self._count = 0

    def push(self, token: int, finish_reason: FinishReason | None) -> tuple[str, FinishReason | None]:
        """The text that is now certain, and why the reply ends here, if it does."""
        self._count += 1
        unspoken = finish_reason == "stop" and not self._params.include_stop_str_in_output
        text = "" if unspoken else self._detokenizer.push(token)
        if finish_reason:
            text += self._detokenizer.peek()
        if self._stops is None:
            return text, finish_reason
        text, stopped = self._stops.push(text, self._count > self._params.min_tokens, finish_reason is not None)
        return text, "stop" if stopped else finish_reason
