"""The requests that a benchmark sends, or a simulation plays."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate

from disagg.config.errors import DisaggError

PREFIX_BLOCK = 512  # the tokens that one of a Mooncake trace's ids stands for


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    prompt_tokens: int
    output_tokens: int
    prefix_ids: tuple[int, ...] = ()  # two prompts share their tokens for as long as these agree


@dataclass(frozen=True, slots=True)
class Workload:
    arrivals: list[Arrival]  # in order, from 0
    too_long: int = 0  # requests that were left out as too long
    empty: int = 0  # and as having no prompt or no output

    @classmethod
    def select(cls, arrivals: list[Arrival], limit: int | None, max_len: int | None) -> "Workload":
        first = sorted(arrivals, key=lambda arrival: arrival.at_s)[:limit]
        real = [arrival for arrival in first if arrival.prompt_tokens and arrival.output_tokens]
        kept = [a for a in real if max_len is None or a.prompt_tokens + a.output_tokens <= max_len]
        if not kept:
            cause = f"all are longer than {max_len} tokens: raise --max-model-len" if real else "all are empty"
            raise DisaggError(f"none of the {len(first)} requests is left, as {cause}")
        shifted = [replace(arrival, at_s=arrival.at_s - kept[0].at_s) for arrival in kept]
        return cls(shifted, len(real) - len(kept), len(first) - len(real))

    @property
    def rate(self) -> float | None:
        """The requests a second, or None if all arrive at once."""
        span_s = self.arrivals[-1].at_s
        return (len(self.arrivals) - 1) / span_s if span_s else None

    def at_rate(self, rate: float) -> list[Arrival]:
        """The arrivals, sped up or slowed down to a rate. If all arrive at once, they get Poisson spacing."""
        times = [arrival.at_s for arrival in self.arrivals] if self.rate else _poisson(len(self.arrivals))
        scale = (len(times) - 1) / rate / (times[-1] or 1)
        return [replace(arrival, at_s=at_s * scale) for arrival, at_s in zip(self.arrivals, times, strict=True)]


def synthetic(count: int, prompt_tokens: int, output_tokens: int, range_ratio: float) -> list[Arrival]:
    """Make up requests whose lengths are uniform within `range_ratio` of those given, and the same in every run."""
    rng = random.Random(1)

    def about(length: int) -> int:
        return max(round(length * (1 + rng.uniform(-range_ratio, range_ratio))), 1)

    return [Arrival(0.0, about(prompt_tokens), about(output_tokens)) for _ in range(count)]


def _poisson(count: int) -> list[float]:
    rng = random.Random(0)
    return list(accumulate((rng.expovariate(1) for _ in range(count - 1)), initial=0.0))
