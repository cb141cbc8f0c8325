"""Turning a reply's tokens into text as they come, up to any stop string."""

import codecs
from bisect import bisect_right
from collections.abc import Container, Sequence

from disagg.protocol.sampling import FinishReason, Job
from disagg.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what bytes that are not a whole character decode to
_CONTEXT_TOKENS = 4
_MOST_HELD_TOKENS = 64  # if this many tokens do not end on a whole character, they are taken for noise


class Detokenizer:
    """Gives the text that each new token adds.

    A token's text depends on its neighbours, so it is decoded together with the tokens before it.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool, kept_tokens: Container[int]
    ) -> None:
        """Tokens in `kept_tokens` have their text even if they are special."""
        self._tokenizer, self.skips_special_tokens, self._kept_tokens = tokenizer, skip_special_tokens, kept_tokens
        self._held: list[int] = []
        self._context_text: str | None = None  # decoded only when it is needed
        self._follows_whole_text = False  # when this is true, most tokens need no decoding
        # A character is at most four bytes, so one of these suffixes starts on a whole one.
        for length in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4):
            self._context = [token for token in prompt[-length:] if not self._is_silent(token)]
            if not tokenizer.decode(self._context).startswith(_BROKEN):
                break

    def push(self, token: int) -> str:
        if self._follows_whole_text and (text := self._tokenizer.own_text(token)):
            self._context, self._context_text = [token], None
            return text
        if self._is_silent(token):
            return ""
        self._held.append(token)
        self._follows_whole_text = False
        text = self._peek()
        if (text or self._context_text or "").endswith(_BROKEN) and len(self._held) < _MOST_HELD_TOKENS:
            return ""
        self._context, self._context_text = self._held, None
        self._held, self._follows_whole_text = [], bool(text) and self._tokenizer.own_text(token) == text
        return text

    def flush(self) -> str:
        """The text that is still held back, without any character that the reply's end has cut short."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        whole = decoder.decode(b"".join(map(self._tokenizer.bytes_of, self._held)))
        return whole if decoder.getstate()[0] else self._peek()

    def _peek(self) -> str:
        if self._context_text is None:
            self._context_text = self._tokenizer.decode(self._context)
        before, text = self._context_text, self._tokenizer.decode(self._context + self._held)
        if before.endswith(_BROKEN) and not text.startswith(before):  # a prompt ended in the middle of a character
            before = before.rstrip(_BROKEN)
        return text[len(before) :]

    def _is_silent(self, token: int) -> bool:
        return self._tokenizer.is_silent(token, self.skips_special_tokens and token not in self._kept_tokens)


class StopStrings:
    """Lets text through until a stop string, holding back whatever may turn out to begin one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = sorted(stops), include_stop
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, may_stop: bool, last: bool) -> tuple[str, bool]:
        """The text to send, and whether a stop string ended it."""
        old, text = len(self._held), self._held + text
        # The first to be complete wins, so that the result does not depend on where tokens end.
        found = [
            (start + len(stop), start)
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start = min(found)
            self.found = text[start:end]
            return text[: end if self._include_stop else start], True
        # Text that has been let through can begin no stop string, so each character is passed over only once.
        cut = len(text) if last else next((i for i in range(len(text)) if self._begins_one(text[i:])), len(text))
        self._held = text[cut:]
        return text[:cut], False

    def _begins_one(self, text: str) -> bool:
        """Whether more text could make this a stop string. In sorted order, such a string would come right after it."""
        index = bisect_right(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)


class TextStream:
    def __init__(self, tokenizer: Tokenizer, job: Job, with_markers: bool = False) -> None:
        self._params = params = job.params
        kept_tokens = set(tokenizer.marker_ids.values()) if with_markers else ()
        self._detokenizer = Detokenizer(tokenizer, job.prompt, params.skip_special_tokens, kept_tokens)
        self._stops = StopStrings(params.stop_strings, params.include_stop_str_in_output) if params.stop else None
        self._count = 0

    @property
    def stop_string(self) -> str | None:
        """The stop string that has ended the text, if any has."""
        return self._stops.found if self._stops else None

    def push(
        self, token: int, finish_reason: FinishReason | None, in_call: bool = False
    ) -> tuple[str, FinishReason | None]:
        """The text that is now certain, and why the reply ends here, if it does.

        Within a call, special tokens have their text, since they are part of an argument.
        """
        self._detokenizer.skips_special_tokens = self._params.skip_special_tokens and not in_call
        self._count += 1
        is_dropped = finish_reason == "stop" and not self._params.include_stop_str_in_output
        text = "" if is_dropped else self._detokenizer.push(token)
        if finish_reason:
            text += self._detokenizer.flush()
        if self._stops is None:
            return text, finish_reason
        text, stopped = self._stops.push(text, self._count > self._params.min_tokens, finish_reason is not None)
        return text, "stop" if stopped else finish_reason
