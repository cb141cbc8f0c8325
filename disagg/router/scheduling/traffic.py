"""What recent requests were like. Placement knows neither the length of a reply nor the requests that will come."""

import math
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
        self._is_new = False

    def on_arrival(self, request: RoutedRequest) -> None:
        self._prompts.append(len(request.job.prompt))
        self.cached_share += ((request.home is not None) - self.cached_share) / _SHARE_MEMORY
        self._is_new = True

    def on_placed(self, is_behind_prompts: bool) -> None:
        self.busy_share += (is_behind_prompts - self.busy_share) / _BURST_MEMORY

    def on_ended(self, request: RoutedRequest) -> None:
        if request.output:
            self._outputs.append(length := len(request.output))
            self.usual_output_tokens += (length - self.usual_output_tokens) / min(len(self._outputs) + 1, _REMEMBERED)
            self._is_new = True

    def on_tick(self, num_running: int) -> None:
        if self._is_new and self._prompts:
            self.long_prompt_tokens = sorted(self._prompts)[len(self._prompts) * 9 // 10]
        if self._is_new and self._outputs:
            # The first replies to end are the shortest, so at first those that still run count as longer ones.
            count = min(len(self._outputs) + num_running, _REMEMBERED)
            self.short_output_tokens = sorted(self._outputs)[min(count // 20, len(self._outputs) - 1)]
        self._is_new = False
