"""Which tokens a grammar allows next."""

import os
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from disagg.protocol.sampling import Grammar
from disagg.text.tokenizer import Tokenizer


class Constraint:
    """One sequence's position in its grammar, which follows from its output alone.

    A constraint that has no matcher allows no token.
    """

    def __init__(self, matcher: LLMatcher | None) -> None:
        self._matcher, self._taken = matcher, list[int]()

    def follow(self, output: list[int]) -> LLMatcher | None:
        if self._matcher is not None:
            if output[: len(self._taken)] != self._taken:  # a step failed, and its token is drawn again
                self._matcher.reset()
                self._taken = []
            self._matcher.consume_tokens([token for token in output[len(self._taken) :] if token >= 0])
            self._taken = output
        return self._matcher


def after(matcher: LLMatcher | None, draft: int) -> LLMatcher | None:
    """The matcher as it would be after a draft token, or None if the grammar forbids that token.

    It is a copy, since not every grammar can be rolled back.
    """
    return copy if matcher and not matcher.is_error() and (copy := matcher.deep_copy()).consume_token(draft) else None


class Compiler:
    """Compiles grammars for one tokenizer. Its slow calls release the GIL, so it can run in a background thread."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._tokenizer: LLTokenizer | None = tokenizer.for_llguidance(vocab_size, eos_token_ids) if tokenizer else None
        self.vocabulary = tokenizer.digest if tokenizer and self._tokenizer else None

    def compile(self, grammar: Grammar, output: list[int]) -> Constraint:
        if self._tokenizer is None or grammar.vocabulary != self.vocabulary:
            return Constraint(None)
        constraint = Constraint(matcher := LLMatcher(self._tokenizer, grammar.text, log_level=0))
        constraint.follow(output)
        matcher.compute_bitmask()  # the first mask builds most of the lexer, which no step should wait for
        return constraint


@cache
def _executor() -> LLExecutor:
    return LLExecutor(min(os.cpu_count() or 1, 8))


def allowed_tokens(matchers: Sequence[LLMatcher | None], vocab_size: int) -> NDArray[np.uint8]:
    """A row of bits for each matcher, which says which tokens it allows, with the lowest token first.

    A grammar that has outgrown its limits allows no token, and so its sequence fails.
    """
    masks = allocate_token_bitmask(len(matchers), vocab_size)
    if live := [(matcher, row) for row, matcher in enumerate(matchers) if matcher is not None]:
        fill_next_token_bitmask_par(_executor(), live, masks)
    masks[[row for row, matcher in enumerate(matchers) if matcher is None or matcher.is_error()]] = 0
    return masks.view(np.uint8)
