"""The ranks of one tensor-parallel worker, and what each owns."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from disagg.distributed.sharding import Shard

# Ranks wait for each other while they load, which may mean a download. A dead one is noticed by other means.
_TIMEOUT = timedelta(hours=2)


class TensorParallelGroup:
    """Alone, every collective does nothing. It is not torch's default group, so a process may hold several."""

    def __init__(self, rank: int = 0, size: int = 1, backend: Any = None) -> None:
        self.rank, self.size, self._backend = rank, size, backend

    @classmethod
    def join(cls, rendezvous: str, rank: int, devices: list[torch.device]) -> "TensorParallelGroup":
        """Ranks share a machine, so they meet through a file and listen on loopback alone."""
        size, device = len(devices), devices[rank]
        store = dist.FileStore(rendezvous, size)  # type: ignore[attr-defined]
        store.set_timeout(_TIMEOUT)
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            if len(set(devices)) < size:
                # NCCL refuses two ranks on one GPU unless they seem to be on different hosts. It then uses sockets.
                os.environ.update(NCCL_HOSTID=f"disagg-rank-{rank}", NCCL_IB_DISABLE="1")
            torch.cuda.set_device(device)
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = _TIMEOUT
            group = cls(rank, size, dist.ProcessGroupNCCL(store, rank, size, nccl))
        else:
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _TIMEOUT
            group = cls(rank, size, gloo(store, rank, size, options))
        group.all_gather_int(0, device)  # NCCL connects on first use, which must precede any measuring or capture
        return group

    def shard(self, total: int) -> Shard:
        return Shard(total, range(total * self.rank // self.size, total * (self.rank + 1) // self.size))

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._backend is not None:
            self._backend.allreduce([x]).wait()
        return x

    def barrier(self, device: torch.device) -> None:
        """Later work on the device follows all that every rank has launched. On a GPU the host does not wait."""
        if self._backend is not None:
            self.all_reduce(torch.zeros(1, device=device))

    def broadcast(self, x: Tensor) -> None:
        """From the first rank."""
        if self._backend is not None:
            self._backend.broadcast([x]).wait()

    def all_gather_columns(self, x: Tensor, total: int) -> Tensor:
        """Join each rank's `shard(total)` of the columns."""
        if self._backend is None:
            return x
        widths = [len(TensorParallelGroup(rank, self.size).shard(total)) for rank in range(self.size)]
        parts = x.new_empty(self.size, len(x), max(widths))
        padded = x if x.shape[1] == max(widths) else torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]))
        self._backend._allgather_base(parts.flatten(0, 1), padded).wait()
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def all_gather_int(self, value: int, device: torch.device) -> list[int]:
        """Every rank's value."""
        return self.all_gather_columns(torch.tensor([[value]], device=device), self.size)[0].tolist()
