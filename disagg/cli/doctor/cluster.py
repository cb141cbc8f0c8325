"""The cluster that `disagg serve` would start."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from disagg.config.settings import EngineSettings
from disagg.engine.startup.build import pick_devices
from disagg.engine.startup.gpus import count_gpus
from disagg.launch.launcher import assign_devices


class WorkerDevices(NamedTuple):
    """The devices on which one worker would run."""

    devices: tuple[torch.device, ...]  # one for each rank
    sharers: int  # the most ranks, of all workers, that share one of these devices


@dataclass(frozen=True)
class Cluster:
    engine: EngineSettings
    prefill: int
    decode: int
    prefill_ranks: int | None = None
    decode_ranks: int | None = None

    @property
    def ranks(self) -> list[int]:
        """Each worker's number of ranks, the prefill workers first."""
        usual = self.engine.tensor_parallel_size
        return [self.prefill_ranks or usual] * self.prefill + [self.decode_ranks or usual] * self.decode

    def workers(self) -> list[WorkerDevices]:
        """Each worker's devices. It raises DisaggError if they are not there."""
        assignments = assign_devices(self.engine.device, self.ranks, count_gpus(self.engine.device))
        return [
            WorkerDevices(tuple(pick_devices(name, ranks)), sharers)
            for (name, sharers), ranks in zip(assignments, self.ranks, strict=True)
        ]
