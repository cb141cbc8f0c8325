"""Which tokens a grammar allows next."""

import time
from collections.abc import Iterable, Sequence

from llguidance import LLMatcher, LLTokenizer

from disagg.protocol.sampling import Grammar
from disagg.text.tokenizer import Tokenizer
from disagg.text.trial import reason_of

NOTHING = b""  # the mask that allows no token. Any other has a bit for each token, with the lowest token first


class Constraint:
    """One sequence's position in its grammar, which follows from its output alone. One thread uses it at a time.

    A constraint that has no matcher allows no token, through no fault of the request.
    """

    def __init__(self, matcher: LLMatcher | None) -> None:
        self._matcher, self._taken = matcher, list[int]()
        self._mask: bytes | None = None if matcher else NOTHING  # after the tokens that are taken
        self.error: str | None = None  # why the grammar allowed no token
        self.last_cpu_s = 0.0  # of the latest call of `masks`

    def has_mask(self, output: list[int]) -> bool:
        """Whether the mask that follows this output is already computed."""
        return self._mask is not None and output == self._taken

    def masks(self, output: list[int], drafts: Sequence[int] = ()) -> list[bytes]:
        """The mask after the output, and one after each draft. A mask may take any time, and releases the GIL."""
        began, matcher = time.thread_time(), self._matcher
        if matcher is None:
            return [NOTHING] * (1 + len(drafts))
        if self._mask is None or output != self._taken:
            self._follow(matcher, output)
            self._mask = self._compute(matcher)
        masks = [self._mask]
        ahead = matcher.deep_copy() if drafts else matcher  # not every grammar can be rolled back
        for draft in drafts:
            masks.append(self._compute(ahead) if masks[-1] and ahead.consume_token(draft) else NOTHING)
        self.last_cpu_s = time.thread_time() - began
        return masks

    def give_up(self, reason: str) -> None:
        """Allow no token from now on."""
        self._matcher, self._mask, self.error = None, NOTHING, reason

    def _follow(self, matcher: LLMatcher, output: list[int]) -> None:
        if output[: len(self._taken)] != self._taken:  # a step failed, and its token is drawn again
            matcher.reset()
            self._taken = []
        for token in output[len(self._taken) :]:  # one at a time, since this call may keep the GIL
            if token >= 0:
                matcher.consume_token(token)
        self._taken, self.error = output, None

    def _compute(self, matcher: LLMatcher) -> bytes:
        mask = matcher.compute_bitmask()
        if not matcher.is_error():
            return mask
        self.error = reason_of(matcher.get_error())
        return NOTHING


class Compiler:
    """Compiles grammars for one tokenizer. Its slow calls release the GIL, so it can run in a background thread."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._tokenizer: LLTokenizer | None = tokenizer.for_llguidance(vocab_size, eos_token_ids) if tokenizer else None
        self.vocabulary = tokenizer.digest if tokenizer and self._tokenizer else None

    def compile(self, grammar: Grammar, output: list[int]) -> Constraint:
        if self._tokenizer is None or grammar.vocabulary != self.vocabulary:
            return Constraint(None)
        constraint = Constraint(LLMatcher(self._tokenizer, grammar.text, log_level=0))
        constraint.masks(output)  # the first mask builds most of the lexer, which no step should wait for
        return constraint
