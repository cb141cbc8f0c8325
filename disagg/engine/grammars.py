"""Masking the tokens that a request's grammar forbids."""

import numpy as np
from llguidance import LLMatcher

from disagg.engine.launch import Extension, Launch
from disagg.engine.runner import Runner
from disagg.text.constraint import after, allowed_tokens


class GrammarMasks(Extension):
    """A mask needs the request's last token, so the host waits for that while the next forward pass is running."""

    def __init__(self, runner: Runner) -> None:
        self._vocab_size = runner.limits.vocab_size
        self._previous: Launch | None = None

    def before_sampling(self, launch: Launch) -> None:
        bound = {index: row.request.constraint for index, row in enumerate(launch.rows) if row.request.constraint}
        matchers: list[LLMatcher | None] = []
        latest = None
        for index, constraint in bound.items():
            request = launch.rows[index].request
            if drafts := launch.rows[index].drafts:
                matchers.append(after(matchers[-1], drafts[-1]))
                continue
            output = request.tokens[request.prompt_len :]
            if (unread := launch.batch.unread.get(launch.batch.sampled[index])) is not None:
                latest = latest or self._latest_tokens()
                output.append(latest[unread])
            matchers.append(constraint.follow(output))
        if bound:
            launch.masks = np.array(list(bound)), allowed_tokens(matchers, self._vocab_size)

    def after_sampling(self, launch: Launch) -> None:
        self._previous = launch

    def _latest_tokens(self) -> list[int]:
        assert self._previous and self._previous.drawn
        self._previous.wait_for_device()
        return self._previous.drawn.tokens.tolist()
