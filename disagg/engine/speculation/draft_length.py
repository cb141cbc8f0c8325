"""Choosing how many tokens to draft, from their measured cost and gain. Plain Python, with no tensors, I/O or clock."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from disagg.engine.sequence import Sequence
from disagg.engine.step import Step, StepResult, work_of
from disagg.protocol.step_time import StepTime

_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_EVEN = StepTime(1, 0, 0, 0, 0, 0)
_ACCEPTANCE_KEPT = 0.95  # at each step that drafts
_LEARNING = 0.25  # how far one step moves what is believed of its length's time
_FORGETTING = 0.003  # at each step, of the other lengths' times, so that they are tried again
_PROBING = 0.01  # the share of time that may go to finding out whether the choice still holds
_LEAST_PROBE_GAP = 4  # steps
_STALE = 0.5  # of a plain step's time. Steps that take less show that what was learnt no longer holds


class DraftLengthController:
    """A verify step takes what the step-time model predicts for its tokens, and an extra time that is measured.

    The extra is the proposer's time, and the overlap that is lost. It starts at 0, so every length gets its chance.
    """

    def __init__(self, most: int, max_rows: int, adaptive: bool) -> None:
        self._most, self._max_rows, self.adaptive = most, max_rows, adaptive
        self.drafts: Counter[str] = Counter()  # by result
        self.start(_EVEN)

    def start(self, step_time: StepTime) -> None:
        self._step_time = step_time
        self._accepted, self._failed = 3.0, 2.0
        self._paces: dict[int, float] = {}  # by octave of the batch: a plain step's time over the model's
        self._extras: dict[int, dict[int, float]] = defaultdict(dict)  # by octave and length, in plain steps
        self._last_ratio = 0.0
        self._undrafted = self._drafted = 0  # steps in a row
        self.speedup = 1.0  # recent tokens a second, over those without drafts

    def for_next_step(self, running: Iterable[Sequence]) -> int:
        """The number of drafts for each decode. There are none beside a prompt, whose step is bound by arithmetic."""
        gaps = [(sequence.gap, sequence.scheduled + 1) for sequence in running]
        contexts = [context for gap, context in gaps if gap]
        return self.choose(len(contexts), sum(contexts)) if contexts and max(gaps)[0] == 1 else 0

    def observe(self, step: Step, result: StepResult) -> None:
        if (work := work_of(step)).tokens == len(step):
            length = max(chunk.num_speculative_tokens for chunk in step)
            self.on_timed(length, work.tokens, work.context, result.seconds)
        pairs = [(chunk.num_speculative_tokens, own) for chunk, own in zip(step, result.chunks, strict=True)]
        if verified := [(allowed, own.num_drafts, len(own.samples) - 1) for allowed, own in pairs if allowed]:
            self.on_verified(verified)

    def choose(self, decodes: int, context: int) -> int:
        """The number of drafts for each of so many decodes, which read so many tokens of context in all."""
        if (most := min(self._most, self._max_rows // decodes - 1)) < 1 or not self.adaptive:
            return max(most, 0)
        lengths = [0, *(length for length in _LENGTHS if length < most), most]
        if decodes.bit_length() not in self._paces:
            return 0
        speeds = {length: self._gain(length) / self._cost(length, decodes, context) for length in lengths}
        if best := max(speeds, key=speeds.__getitem__):  # now and then it measures a plain step again
            return 0 if self._drafted >= max((speeds[best] - 1) / _PROBING, _LEAST_PROBE_GAP) else best
        probe_gap = max((self._cost(1, decodes, context) - 1) / _PROBING, _LEAST_PROBE_GAP)
        return 1 if self._undrafted >= probe_gap else 0

    def on_verified(self, results: list[tuple[int, int, int]]) -> None:
        """For each decode, `results` has the drafts that it was allowed, that it got, and that were accepted."""
        accepted = sum(held for _, _, held in results)
        self.drafts.update(accepted=accepted, rejected=sum(got for _, got, _ in results) - accepted)
        self._accepted = self._accepted * _ACCEPTANCE_KEPT + accepted
        self._failed = self._failed * _ACCEPTANCE_KEPT + sum(1 for allowed, _, held in results if held < allowed)

    def on_timed(self, length: int, decodes: int, context: int, seconds: float) -> None:
        """Learn from the time of a step that had only decodes in it."""
        octave, ratio = decodes.bit_length(), seconds / self._step_time.seconds(decodes, context)
        extras = self._extras[octave]
        for other in extras:
            extras[other] *= 1 - _FORGETTING
        self._undrafted, self._drafted = (0, self._drafted + 1) if length else (self._undrafted + 1, 0)
        pace = self._paces.setdefault(octave, 1.0 if length else ratio)
        # No step is much quicker than a plain one. But one that the host read late makes the next look so.
        slower, self._last_ratio = max(ratio, self._last_ratio), ratio
        if slower < _STALE * pace:
            pace = self._paces[octave] = slower
            extras.clear()
        if length:
            cost = self._cost(length, decodes, context)
            error = min(ratio / pace, 2 * cost) - cost  # one stall is not to condemn a length
            extras[length] = extras[length] + _LEARNING * error if length in extras else error
        else:
            self._paces[octave] += _LEARNING * (min(ratio, 2 * pace) - pace)
        self.speedup += (self._gain(length) / self._cost(length, decodes, context) - self.speedup) * (
            1 - _ACCEPTANCE_KEPT
        )

    def _gain(self, length: int) -> float:
        """The expected tokens from a step, if each draft is accepted as often as the one before it."""
        acceptance = self._accepted / (self._accepted + self._failed)
        return sum([acceptance**held for held in range(length + 1)])

    def _cost(self, length: int, decodes: int, context: int) -> float:
        """A step's time, as a multiple of the same step's without drafts."""
        seconds, extra = self._step_time.seconds, self._extras[decodes.bit_length()].get(length, 0.0)
        return max(seconds(decodes * (length + 1), context) / seconds(decodes, context) + extra, 1.0)
