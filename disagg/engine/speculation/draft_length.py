"""How many drafts pay, from what they were seen to cost and to gain. Plain Python, with no tensors, I/O or clock."""

from collections import Counter, defaultdict

from disagg.protocol.step_time import StepTime

_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_EVEN = StepTime(1, 0, 0, 0, 0, 0)
_ACCEPTANCE_KEPT = 0.95  # at each step that drafts
_LEARNING = 0.25  # how far one step moves what is believed of its width's time
_FORGETTING = 0.003  # at each step, of the other widths' times, so that they are tried again
_PROBING = 0.01  # the share of time that may go to finding out whether the choice still holds
_LEAST_PROBE_GAP = 4  # steps
_STALE = 0.5  # of a plain step's time. Steps that take less show that what was learnt no longer holds


class Governor:
    """A step of each width takes what the step-time model says for its tokens, and an extra that is measured.

    The extra is the proposer's time, and the overlap that is lost. It starts at none, so every width gets its chance.
    """

    def __init__(self, most: int, max_rows: int, adaptive: bool) -> None:
        self._most, self._max_rows, self.adaptive = most, max_rows, adaptive
        self.drafts: Counter[str] = Counter()  # by result
        self.start(_EVEN)

    def start(self, step_time: StepTime) -> None:
        self._step_time = step_time
        self._accepted, self._failed = 3.0, 2.0
        self._paces: dict[int, float] = {}  # by octave of the batch: a plain step's time over the model's
        self._extras: dict[int, dict[int, float]] = defaultdict(dict)  # by that and the width, in plain steps
        self._last_ratio = 0.0
        self._undrafted = self._drafted = 0  # steps in a row
        self.speedup = 1.0  # of recent steps, in tokens a second

    def width(self, streams: int, context: int) -> int:
        """The drafts for each of so many streams, which read so many tokens in all."""
        if (most := min(self._most, self._max_rows // streams - 1)) < 1 or not self.adaptive:
            return max(most, 0)
        widths = [0, *(width for width in _WIDTHS if width < most), most]
        if streams.bit_length() not in self._paces:
            return 0
        speeds = {width: self._gain(width) / self._cost(width, streams, context) for width in widths}
        if best := max(speeds, key=speeds.__getitem__):  # but the plain steps that it is judged by may have changed
            return 0 if self._drafted >= max((speeds[best] - 1) / _PROBING, _LEAST_PROBE_GAP) else best
        return int(self._undrafted >= max((self._cost(1, streams, context) - 1) / _PROBING, _LEAST_PROBE_GAP))

    def on_verified(self, results: list[tuple[int, int, int]]) -> None:
        """For each stream: the drafts that it had room for, those that it got, and those that held."""
        accepted = sum(held for _, _, held in results)
        self.drafts.update(accepted=accepted, rejected=sum(got for _, got, _ in results) - accepted)
        self._accepted = self._accepted * _ACCEPTANCE_KEPT + accepted
        self._failed = self._failed * _ACCEPTANCE_KEPT + sum(held < room for room, _, held in results)

    def on_timed(self, width: int, streams: int, context: int, seconds: float) -> None:
        """Of a step with only streams in it."""
        octave, ratio = streams.bit_length(), seconds / self._step_time.seconds(streams, context)
        extras = self._extras[octave]
        for other in extras:
            extras[other] *= 1 - _FORGETTING
        self._undrafted, self._drafted = (0, self._drafted + 1) if width else (self._undrafted + 1, 0)
        pace = self._paces.setdefault(octave, 1.0 if width else ratio)
        # No step is much quicker than a plain one. But one that the host read late makes the next look so.
        slower, self._last_ratio = max(ratio, self._last_ratio), ratio
        if slower < _STALE * pace:
            pace = self._paces[octave] = slower
            extras.clear()
        if width:
            cost = self._cost(width, streams, context)
            error = min(ratio / pace, 2 * cost) - cost  # one stall is not to condemn a width
            extras[width] = extras[width] + _LEARNING * error if width in extras else error
        else:
            self._paces[octave] += _LEARNING * (min(ratio, 2 * pace) - pace)
        self.speedup += (self._gain(width) / self._cost(width, streams, context) - self.speedup) * (
            1 - _ACCEPTANCE_KEPT
        )

    def _gain(self, width: int) -> float:
        """Tokens a step, if each draft holds as often as the one before."""
        acceptance = self._accepted / (self._accepted + self._failed)
        return sum([acceptance**held for held in range(width + 1)])

    def _cost(self, width: int, streams: int, context: int) -> float:
        """In plain steps."""
        seconds, extra = self._step_time.seconds, self._extras[streams.bit_length()].get(width, 0.0)
        return max(seconds(streams * (width + 1), context) / seconds(streams, context) + extra, 1.0)
