"""The scheduler and the runner, joined."""

import time
from collections import deque

from disagg.engine.forward import OnLayers
from disagg.engine.ranks.followers import Followers
from disagg.engine.runner import Flight, Runner
from disagg.engine.scheduler import Scheduler
from disagg.engine.sequence import Output, Step, work_of
from disagg.protocol.card import ModelCard
from disagg.protocol.identity import Identity
from disagg.protocol.sampling import Sample


class Engine:
    """On a GPU, the host reads each step's tokens a step late, so the device never waits for Python:

    device   |---- step 1 ----|---- step 2 ----|---- step 3 ----|
    host       launch 2        read 1, launch 3  read 2, launch 4
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        identity: Identity,
        card: ModelCard,
        rehearsal_s: float,
        host_blocks: int,
    ) -> None:
        self.scheduler, self.runner, self.identity, self.card = scheduler, runner, identity, card
        self.rehearsal_s = rehearsal_s  # what its worst step took at start, and some more
        self.host_blocks = host_blocks  # that a worker may keep on the host
        self.followers: Followers | None = None
        self.overlap = runner.device.type == "cuda"
        self._flights: deque[Flight] = deque()
        self._ended_at = 0.0  # of the last step

    def execute(self, step: Step, on_layers: OnLayers | None = None) -> tuple[Step, list[Sample]] | None:
        """Launch `step` unless it is empty, and give the results of the oldest step if they are due.

        This is all the device work, and takes no block or seat, so it may have a thread of its own.
        """
        if step:
            self._flights.append(self.runner.launch(step, on_layers))
        if len(self._flights) <= (self.overlap and bool(step) and not any(chunk.room for chunk in step)):
            return None
        flight = self._flights.popleft()
        samples, now = flight.wait(), time.perf_counter()
        if (governor := self.scheduler.governor) and (work := work_of(flight.step)).tokens == len(flight.step):
            # The host's work between steps counts too, but a wait for requests does not.
            seconds = min(now - self._ended_at, 1.5 * (now - flight.launched_at))
            governor.on_timed(max(chunk.room for chunk in flight.step), work.tokens, work.context, seconds)
        self._ended_at = now
        return flight.step, samples

    def abandon(self) -> None:
        """After `execute` has raised: forget the steps in flight, once the device is done with them."""
        self._flights.clear()
        self.runner.checkpoint()()

    def reset(self) -> None:
        """Forget every sequence and block, whatever state an interruption left them in."""
        self.abandon()
        self.scheduler.reset()

    def step(self) -> list[Output]:
        finished = self.execute(self.scheduler.schedule())
        return self.scheduler.complete(*finished) if finished else []
