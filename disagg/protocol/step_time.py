"""How long a worker's step takes. Workers fit and publish it; schedulers, routers and the simulator predict by it."""

from bisect import bisect_right
from typing import Annotated, NamedTuple

import msgspec

LEAST_CHUNK = 128  # tokens of prompt in a step, however late that makes it, or a busy worker would starve its prompts
AIM = 0.95  # of the inter-token target, so that the model's error does not carry a stream over it

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Work(NamedTuple):
    """What a step's time depends on."""

    tokens: int = 0
    context: int = 0  # positions whose KV is read
    pairs: int = 0  # of a prompt's queries and the keys that they see

    def with_chunk(self, start: int, count: int) -> "Work":
        pairs = count * (2 * start + count + 1) // 2 if count > 1 else 0
        return Work(self.tokens + count, self.context + start + count, self.pairs + pairs)


class StepTime(msgspec.Struct, frozen=True):
    """Linear in the work, but for one bend: up to `knee_tokens`, reading the weights hides most of the arithmetic."""

    base_s: _Amount
    early_token_s: _Amount  # for each token up to the knee
    token_s: _Amount  # for each one past it
    context_s: _Amount
    pair_s: _Amount
    knee_tokens: _Amount

    def seconds(self, tokens: float, context: float = 0, pairs: float = 0) -> float:
        past = tokens - self.knee_tokens
        bend = past * (self.token_s - self.early_token_s) if past > 0 else 0.0
        return self.base_s + tokens * self.early_token_s + bend + context * self.context_s + pairs * self.pair_s

    def chunk_within(self, target_s: float, work: Work, start: int, most: int) -> int:
        """How many tokens of a prompt, from `start`, a step has time for beside `work`."""
        counts = range(1, most + 1)
        return bisect_right(counts, AIM * target_s, key=lambda count: self.seconds(*work.with_chunk(start, count)))

    def compute_seconds(self, start: int, end: int) -> float:
        """What these positions of a prompt add to steps that run anyway."""
        return (end - start) * (self.token_s + self.pair_s * (start + end) / 2)

    def prompt_seconds(
        self, start: int, end: int, budget: int, streams: float = 0, context: float = 0, target_s: float = 0
    ) -> float:
        """From the first step on these positions to the last. Beside streams, chunks are sized to `target_s`."""
        count, depth, chunk = end - start, (start + end) / 2, max(budget - streams, 1)
        if streams and target_s:
            knee, token_s = self.knee_tokens, self.token_s + self.pair_s * depth
            room_s = AIM * target_s - self.seconds(streams + knee, context + depth) + knee * self.token_s
            if room_s < chunk * token_s:
                chunk = min(chunk, room_s / token_s if room_s > LEAST_CHUNK * token_s else LEAST_CHUNK)
        steps = count / chunk if count > chunk else 1
        return steps * self.seconds(streams + count / steps, context + depth, count * depth / steps)
