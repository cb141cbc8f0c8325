"""The cluster that `disagg serve` would start."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from disagg.config.settings import EngineSettings
from disagg.engine.startup.build import pick_devices
from disagg.engine.startup.gpus import count_gpus
from disagg.launch.launcher import assign_devices


class Seat(NamedTuple):
    """Where a worker would run."""

    devices: tuple[torch.device, ...]  # one for each rank
    sharers: int  # the most ranks, of all workers, on one of them


@dataclass(frozen=True)
class Cluster:
    engine: EngineSettings
    prefill: int
    decode: int
    prefill_ranks: int | None = None
    decode_ranks: int | None = None

    @property
    def ranks(self) -> list[int]:
        """Of each worker, the prefill workers first."""
        usual = self.engine.tensor_parallel_size
        return [self.prefill_ranks or usual] * self.prefill + [self.decode_ranks or usual] * self.decode

    def seats(self) -> list[Seat]:
        """Raises DisaggError if the devices are not there."""
        places = assign_devices(self.engine.device, self.ranks, count_gpus(self.engine.device))
        return [
            Seat(tuple(pick_devices(name, ranks)), sharers)
            for (name, sharers), ranks in zip(places, self.ranks, strict=True)
        ]
