"""After a request fails, finding out whether the engine is at fault, so that no request can condemn a worker."""

import secrets

from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Output, Sequence
from disagg.protocol.card import ModelCard
from disagg.protocol.sampling import SamplingParams

_MOST_FAILURES = 3  # in a row


class SelfTest:
    def __init__(self, scheduler: Scheduler, card: ModelCard) -> None:
        self._scheduler, self._card = scheduler, card
        self._is_running, self._failures = False, 0

    @property
    def has_failed(self) -> bool:
        return self._failures >= _MOST_FAILURES

    def observe(self, outputs: list[Output]) -> None:
        """Look at a step's outputs, whoever owns them, and run a prompt of one token if any is an error."""
        errors = [output for output in outputs if output.finish_reason == "error" and not output.fault]
        if self._is_running and any(output.sequence.owner is self for output in outputs):
            self._is_running = False
            self._failures = self._failures + 1 if any(error.sequence.owner is self for error in errors) else 0
        if errors and not (self._is_running or self.has_failed):
            job = self._card.job([secrets.randbelow(self._card.vocab_size)], SamplingParams(max_tokens=1))
            sequence, self._is_running = Sequence("self-test", job, self), True
            sequence.num_counted = 1  # it is left out of the statistics
            self._scheduler.submit(sequence)
