"""The outcome of each request, live or simulated, and their summary."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from disagg.router.scheduling.targets import Targets

GOOD_SHARE = 0.9  # the share of requests that must meet both targets for a rate to count as served
STILL_WAITING = "no token by the end of the run"
PERCENTILES = (50, 90, 99)


@dataclass(slots=True)
class Outcome:
    due_s: float  # when it was due to be sent. Its latency counts from then
    prompt_tokens: int
    output_tokens: int = 0
    first_s: float = 0.0
    last_s: float = 0.0
    error: str | None = None
    cached_tokens: int | None = None  # None if the server does not say
    cached_by_tier: dict[str, int] | None = None

    @property
    def ttft_s(self) -> float:
        return self.first_s - self.due_s

    @property
    def itl_s(self) -> float:
        """The mean time between its tokens."""
        return (self.last_s - self.first_s) / max(self.output_tokens - 1, 1)

    def meets(self, targets: Targets) -> bool:
        return not self.error and self.ttft_s <= targets.ttft_s and self.itl_s <= targets.itl_s


def percentiles(values: Sequence[float]) -> dict[str, float | None]:
    return {f"p{rank}": float(np.percentile(values, rank)) if len(values) else None for rank in PERCENTILES}


def summarise(outcomes: list[Outcome], targets: Targets) -> dict[str, Any]:
    done = [outcome for outcome in outcomes if not outcome.error]
    good, span_s = sum(outcome.meets(targets) for outcome in done), max((o.last_s for o in done), default=1.0)
    return {
        "requests": len(outcomes),
        "errors": dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
        "good_share": good / len(outcomes),
        "good_rps": good / span_s,
        "throughput_rps": len(done) / span_s,
        "prompt_tokens": sum(outcome.prompt_tokens for outcome in done),
        "output_tokens": (output_tokens := sum(outcome.output_tokens for outcome in done)),
        "output_tokens_per_s": output_tokens / span_s,
        "ttft_s": percentiles([outcome.ttft_s for outcome in done]),
        "mean_itl_s": percentiles([outcome.itl_s for outcome in done if outcome.output_tokens > 1]),
    }


def summarise_turns(
    outcomes: list[Outcome], ideal_tokens: list[int], seconds: float, targets: Targets
) -> dict[str, Any]:
    """`ideal_tokens` has what an unbounded cache would have left to compute of each turn."""
    done = [(outcome, ideal) for outcome, ideal in zip(outcomes, ideal_tokens, strict=True) if not outcome.error]
    prompt_tokens, ideal = sum(outcome.prompt_tokens for outcome, _ in done), sum(ideal for _, ideal in done)
    is_known = any(outcome.cached_tokens is not None for outcome, _ in done)
    computed = prompt_tokens - sum(outcome.cached_tokens or 0 for outcome, _ in done)
    tiers = Counter[str]()
    for outcome, _ in done:
        tiers.update(outcome.cached_by_tier)
    return {
        "turns": len(outcomes),
        "errors": dict(Counter(outcome.error for outcome in outcomes if outcome.error)),
        "good_share": sum(outcome.meets(targets) for outcome in outcomes) / max(len(outcomes), 1),
        "turns_per_s": sum(outcome.last_s < seconds for outcome, _ in done) / seconds,
        "prompt_tokens": prompt_tokens,
        "ideal_tokens": ideal,
        "computed_tokens": computed if is_known else None,
        "computed_over_ideal": computed / ideal if is_known else None,
        "cached_share_by_tier": {tier: tokens / prompt_tokens for tier, tokens in tiers.items()},
        "ttft_s": percentiles([outcome.ttft_s for outcome, _ in done]),
        "mean_itl_s": percentiles([outcome.itl_s for outcome, _ in done if outcome.output_tokens > 1]),
    }
