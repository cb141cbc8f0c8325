"""How long a worker's step takes. Workers fit and publish it; schedulers, routers and the simulator predict by it."""

from bisect import bisect_right
from typing import Annotated, NamedTuple

import msgspec

LEAST_CHUNK = 128  # a step takes this many prompt tokens even if that makes it late, or prompts would starve
AIM = 0.95  # the share of the inter-token target to plan for, which leaves room for the model's error

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class StepWork(NamedTuple):
    """What a step's time depends on."""

    tokens: int = 0
    context: int = 0  # positions whose KV is read
    pairs: int = 0  # pairs of a prompt's query and a key that it attends to

    def with_chunk(self, start: int, count: int) -> "StepWork":
        pairs = count * (2 * start + count + 1) // 2 if count > 1 else 0
        return StepWork(self.tokens + count, self.context + start + count, self.pairs + pairs)


class StepTime(msgspec.Struct, frozen=True):
    """A step's time is linear in its work, with a bend at `knee_tokens`. Below that, reading weights dominates.

    With experts, the first tokens each read new weights, and later ones mostly share them. So below the knee, the time
    also rises above the straight line: `curve_s` of it grows as a cubic that levels off at the knee.
    """

    base_s: _Amount
    early_token_s: _Amount  # for each token up to the knee
    token_s: _Amount  # for each one past it
    context_s: _Amount
    pair_s: _Amount
    knee_tokens: _Amount
    curve_s: _Amount = 0.0

    def seconds(self, tokens: float, context: float = 0, pairs: float = 0) -> float:
        past = tokens - self.knee_tokens
        if past >= 0:
            bend = past * (self.token_s - self.early_token_s)
        else:
            left = -past / self.knee_tokens
            bend = self.curve_s * (left - left**3)
        return self.base_s + tokens * self.early_token_s + bend + context * self.context_s + pairs * self.pair_s

    def chunk_within(self, target_s: float, work: StepWork, start: int, most: int) -> int:
        """How many tokens of a prompt, from `start`, a step has time for beside `work`."""
        counts = range(1, most + 1)
        return bisect_right(counts, AIM * target_s, key=lambda count: self.seconds(*work.with_chunk(start, count)))

    def compute_seconds(self, start: int, end: int) -> float:
        """The time that these positions of a prompt add to steps that run anyway."""
        return (end - start) * (self.token_s + self.pair_s * (start + end) / 2)

    def prompt_seconds(
        self, start: int, end: int, budget: int, decodes: float = 0, context: float = 0, target_s: float = 0
    ) -> float:
        """The time for all the steps on these positions. Beside decodes, their chunks are sized to `target_s`."""
        count, depth, chunk = end - start, (start + end) / 2, max(budget - decodes, 1)
        if decodes and target_s:
            knee, token_s = self.knee_tokens, self.token_s + self.pair_s * depth
            room_s = AIM * target_s - self.seconds(decodes + knee, context + depth) + knee * self.token_s
            if room_s < chunk * token_s:
                chunk = min(chunk, room_s / token_s if room_s > LEAST_CHUNK * token_s else LEAST_CHUNK)
        steps = count / chunk if count > chunk else 1
        return steps * self.seconds(decodes + count / steps, context + depth, count * depth / steps)


class Speed(NamedTuple):
    """The two step times from which default latency targets follow."""

    lone_step_s: float  # of a single decode
    full_step_s: float  # of as much prompt as a step takes

    @classmethod
    def of(cls, step_time: StepTime, budget: int) -> "Speed":
        return cls(step_time.seconds(1), step_time.prompt_seconds(0, budget, budget))

    def corrected(self, first: "Speed", latest: "Speed") -> "Speed":
        """Take the latest times where they show that the first ones, from the warm-up, were taken on a busy machine.

        Times only ever come down, so load does not move them, and only in large steps, so noise does not either.
        """
        times = zip(self, first, latest, strict=True)
        return Speed(*[new if new < min(warm_up / 2, 0.8 * best) else best for best, warm_up, new in times])
