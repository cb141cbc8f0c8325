"""Fitting the step-time model to the steps that really ran. It has no clock of its own."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from disagg.protocol.step_time import StepTime, StepWork

Timing = tuple[StepWork, float]  # and its seconds

_KNEES = (2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_REFIT_S = 1.0
_PACE_MEMORY_S = 2.0  # how many seconds of steps the pace remembers
_KIND_MEMORY = 20  # steps
_MOST_SURPRISE = 2  # a step that is off by more than this factor changes only the pace
_FORGIVEN_AFTER_S = 30.0


def fit(timings: Iterable[Timing], knees: Iterable[float] = _KNEES) -> StepTime:
    """The model with the least squared relative error, among those with no negative term."""
    tokens, context, pairs, seconds = np.array([(*work, seconds) for work, seconds in timings], float).T
    fits = []
    # A knee needs steps well past it, or the cost of a prompt's token would rest on nothing.
    for knee in [knee for knee in knees if 4 * knee <= tokens.max()] or [0]:
        early = np.minimum(tokens, knee)
        columns = [np.ones_like(tokens), early, tokens - early, context, pairs, 1 - (1 - early / (knee or 1)) ** 3]
        terms = np.stack(columns, axis=1) / seconds[:, None]
        base_s, early_s, token_s, context_s, pair_s, curve_s = costs = _nonnegative_costs(terms).tolist()
        model = StepTime(base_s, early_s + curve_s / (knee or 1), token_s, context_s, pair_s, knee, curve_s)
        fits.append((np.square(terms @ costs - 1).sum(), model))
    return min(fits, key=lambda pair: pair[0])[1]


def _nonnegative_costs(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Solve by least squares, and drop the most negative term again and again until none is negative."""
    scales, used = np.linalg.norm(terms, axis=0), np.array(terms.any(axis=0))
    while True:
        costs = np.zeros(len(used))
        costs[used] = np.linalg.lstsq(terms[:, used] / scales[used], np.ones(len(terms)), rcond=None)[0]
        if costs.min() >= 0:
            return np.divide(costs, scales, where=used, out=costs)
        used[costs.argmin()] = False


class StepFit:
    """The step-time model, as the product of a shape that changes slowly and a pace that changes quickly.

    The shape is fitted to one running mean for each kind of step, so an hour of decoding does not make it forget
    prefill. The pace carries a slowdown that shows in any step over to all the others.
    """

    _shape: StepTime
    _pace: float
    _ratios: deque[float]  # the latest steps' times over what the shape predicts
    _fitted_at: float
    _stepped_at: float | None

    def __init__(self, warm_up: list[Timing]) -> None:
        self._warm_up, self.first = warm_up, fit(warm_up)
        self.latest = self.first  # as of the last `refresh`
        self._start_over()

    def observe(self, work: StepWork, seconds: float, now: float) -> None:
        # The pace follows the median of the last three ratios, so a single stall does not move it.
        self._ratios.append(max(seconds, 1e-9) / self._shape.seconds(*work))
        # A step counts for at least the time that was predicted, so a model that is far too slow soon comes right.
        weight_s = max(seconds, self._pace * self._shape.seconds(*work))
        self._pace *= (sorted(self._ratios)[1] / self._pace) ** min(weight_s / _PACE_MEMORY_S, 0.25)
        self._stepped_at = now
        if not 1 / _MOST_SURPRISE < self._ratios[-1] / self._pace < _MOST_SURPRISE:
            return
        # A kind that is new starts as predicted, or one odd step would weigh as much as a mean of many.
        mean = self._kinds.setdefault(_kind(work), np.array([*work, self._shape.seconds(*work)]))
        mean += (np.array([*work, seconds / self._pace]) - mean) / _KIND_MEMORY

    def refresh(self, now: float) -> None:
        self.latest = self.model(now)

    def model(self, now: float) -> StepTime:
        if self._stepped_at is None:
            return self.first
        if self._fitted_at < self._stepped_at and now - self._fitted_at > _REFIT_S:
            means = [(StepWork(*mean[:3]), mean[3]) for mean in self._kinds.values()]
            self._shape, self._fitted_at = (
                fit(means, [knee for knee in _KNEES if 0.5 <= knee / (self._shape.knee_tokens or 1) <= 2]),
                now,
            )
        shape, pace = self._shape, self._pace
        # Routers send nothing to a worker that looks slow, so it would never show that it has recovered.
        if now - self._stepped_at > _FORGIVEN_AFTER_S and shape.seconds(1) * pace > self.first.seconds(1):
            self._start_over()
            return self.first
        costs = {name: cost * pace for name, cost in asdict(shape).items() if name.endswith("_s")}
        return replace(shape, **costs)

    def _start_over(self) -> None:
        self._kinds = {_kind(work): np.array([*work, seconds]) for work, seconds in self._warm_up}
        self._shape, self._pace, self._fitted_at = self.first, 1.0, -math.inf
        self._stepped_at, self._ratios = None, deque([1.0] * 3, maxlen=3)


def _kind(work: StepWork) -> tuple[int, int, int]:
    return work.tokens.bit_length(), work.context.bit_length(), work.pairs.bit_length() // 2
