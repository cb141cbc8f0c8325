"""What recent requests were like. Placement knows neither the length of a reply nor the requests that will come."""

import math
from bisect import bisect_left, insort
from collections import deque

from disagg.router.scheduling.routed import RoutedRequest

_REMEMBERED = 500  # requests
_SHARE_MEMORY, _BURST_MEMORY = 50, 20
_FIRST_OUTPUT_GUESS = 256.0


class Traffic:
    def __init__(self) -> None:
        self.usual_output_tokens, self.short_output_tokens = _FIRST_OUTPUT_GUESS, math.inf
        self.long_prompt_tokens, self.cached_share, self.busy_share = 0, 0.0, 0.0
        self._prompts: deque[int] = deque(maxlen=_REMEMBERED)
        self._outputs: deque[int] = deque(maxlen=_REMEMBERED)
        self._by_length: list[int] = []  # the same, in order
        self._is_new = False

    def on_arrival(self, request: RoutedRequest) -> None:
        self._prompts.append(len(request.job.prompt))
        self.cached_share += ((request.home is not None) - self.cached_share) / _SHARE_MEMORY
        self._is_new = True

    def on_placed(self, is_behind_prompts: bool) -> None:
        self.busy_share += (is_behind_prompts - self.busy_share) / _BURST_MEMORY

    def on_ended(self, request: RoutedRequest, num_running: int) -> None:
        if not request.output:
            return
        outputs, length = self._outputs, len(request.output)
        if len(outputs) == _REMEMBERED:
            del self._by_length[bisect_left(self._by_length, outputs[0])]
        outputs.append(length)
        insort(self._by_length, length)
        self.usual_output_tokens += (length - self.usual_output_tokens) / min(len(outputs) + 1, _REMEMBERED)
        # The first replies to end are the shortest, so at first those that still run count as longer ones.
        index = min(len(outputs) + num_running, _REMEMBERED) // 20
        self.short_output_tokens = self._by_length[index] if index < len(outputs) else math.inf

    def on_tick(self) -> None:
        if self._is_new:
            self.long_prompt_tokens, self._is_new = sorted(self._prompts)[len(self._prompts) * 9 // 10], False
