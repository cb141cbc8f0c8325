"""A loaded model on its devices, which takes steps and gives their results."""

import time
from collections import deque
from dataclasses import dataclass, field

from disagg.engine.forward import OnLayers
from disagg.engine.launch import Launch
from disagg.engine.ranks.followers import Followers
from disagg.engine.runner import Runner
from disagg.engine.step import Step, StepResult
from disagg.protocol.card import ModelCard
from disagg.protocol.identity import Identity


@dataclass
class Executor:
    """On a GPU, the host reads each step's tokens a step late, so the device never waits for Python:

    device   |---- step 1 ----|---- step 2 ----|---- step 3 ----|
    host       launch 2        read 1, launch 3  read 2, launch 4

    It shares nothing that can change with the scheduler, so it may have a thread of its own.
    """

    runner: Runner
    identity: Identity
    card: ModelCard
    warm_up_s: float  # how long its worst step and a few more took at start
    overlap: bool
    followers: Followers | None = None
    _launches: deque[Launch] = field(default_factory=deque)
    _ended_at: float = 0.0  # when the last step ended

    def execute(self, step: Step, on_layers: OnLayers | None = None) -> StepResult | None:
        """Launch `step` unless it is empty, and return the result of the oldest step if that is due."""
        if step:
            self._launches.append(self.runner.launch(step, on_layers))
        stays_in_flight = self.overlap and step and not any(chunk.num_speculative_tokens for chunk in step)
        if len(self._launches) <= (1 if stays_in_flight else 0):
            return None
        launch = self._launches.popleft()
        chunks, now = launch.wait(), time.perf_counter()
        # The host's work between steps counts too, but a wait for requests does not.
        seconds, self._ended_at = min(now - self._ended_at, 1.5 * (now - launch.launched_at)), now
        return StepResult(chunks, seconds, launch.shared_keys)

    def abandon(self) -> None:
        """Forget the steps in flight after `execute` has raised, once the device is done with them."""
        self._launches.clear()
        self.runner.record_event()()
