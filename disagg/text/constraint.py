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
    """One sequence's place in its grammar, which follows from its output alone. With no matcher, nothing is allowed."""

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
    """Where it would be. A copy, since not every grammar can be rolled back."""
    return copy if matcher and not matcher.is_error() and (copy := matcher.deep_copy()).consume_token(draft) else None


class Compiler:
    """Slow calls let other threads run."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_token_ids: Iterable[int]) -> None:
        self._guide: LLTokenizer | None = tokenizer.guide(vocab_size, eos_token_ids) if tokenizer else None
        self.vocabulary = tokenizer.digest if tokenizer and self._guide else None

    def compile(self, grammar: Grammar, output: list[int]) -> Constraint:
        if self._guide is None or grammar.vocabulary != self.vocabulary:
            return Constraint(None)
        constraint = Constraint(matcher := LLMatcher(self._guide, grammar.text, log_level=0))
        constraint.follow(output)
        matcher.compute_bitmask()  # the first builds most of the lexer, which no step should wait for
        return constraint


@cache
def _executor() -> LLExecutor:
    return LLExecutor(min(os.cpu_count() or 1, 8))


def allowed_tokens(matchers: Sequence[LLMatcher | None], vocab_size: int) -> NDArray[np.uint8]:
    """A bit for each token, the lowest first. A grammar that has outgrown its limits allows none, and so fails."""
    masks = allocate_token_bitmask(len(matchers), vocab_size)
    if live := [(matcher, row) for row, matcher in enumerate(matchers) if matcher is not None]:
        fill_next_token_bitmask_par(_executor(), live, masks)
    masks[[row for row, matcher in enumerate(matchers) if matcher is None or matcher.is_error()]] = 0
    return masks.view(np.uint8)
