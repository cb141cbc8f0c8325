"""Collective operations between the ranks of one tensor-parallel worker."""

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
    """The ranks of one worker. With a single rank, every collective does nothing.

    It is not torch's default process group, so a process may hold several.
    """

    def __init__(self, rank: int = 0, size: int = 1, backend: Any = None) -> None:
        self.rank, self.size, self._backend = rank, size, backend

    @classmethod
    def join(cls, rendezvous: str, rank: int, devices: list[torch.device]) -> "TensorParallelGroup":
        """Connect to the other ranks.

        They share a machine, so the rendezvous is a file and they listen on loopback only.
        """
        size, device = len(devices), devices[rank]
        store = dist.FileStore(rendezvous, size)  # type: ignore[attr-defined]
        store.set_timeout(_TIMEOUT)
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            if len(set(devices)) < size:
                # NCCL refuses two ranks on one GPU unless they seem to be on different hosts. It then uses sockets.
                os.environ.update(NCCL_HOSTID=f"disagg-rank-{rank}", NCCL_IB_DISABLE="1")
            torch.cuda.set_device(device)
            nccl: Any = dist.ProcessGroupNCCL
            group = cls(rank, size, nccl(store, rank, size, _TIMEOUT))
        else:
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()  # torch has no public way to give one group an address
            options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _TIMEOUT
            group = cls(rank, size, gloo(store, rank, size, options))
        group.all_gather_int(0, device)  # NCCL connects on first use, which must precede any measuring or capture
        return group

    def shard(self, total: int) -> Shard:
        """This rank's part of a dimension of size `total`."""
        return Shard(total, range(total * self.rank // self.size, total * (self.rank + 1) // self.size))

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self._backend is not None:
            self._backend.allreduce([x]).wait()
        return x

    def barrier(self, device: torch.device) -> None:
        """Make later work on the device wait for all that every rank has launched. On a GPU the host does not wait."""
        if self._backend is not None:
            self.all_reduce(torch.zeros(1, device=device))

    def broadcast(self, x: Tensor) -> None:
        """Overwrite a tensor with rank 0's."""
        if self._backend is not None:
            self._backend.broadcast([x]).wait()

    def all_gather_columns(self, x: Tensor, total: int) -> Tensor:
        """Concatenate every rank's `shard(total)` of a matrix's columns."""
        if self._backend is None:
            return x
        widths = [len(TensorParallelGroup(rank, self.size).shard(total)) for rank in range(self.size)]
        parts = x.new_empty(self.size, len(x), max(widths))
        padded = x if x.shape[1] == max(widths) else torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]))
        self._backend.allgather([list(parts)], [padded]).wait()
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def all_gather_int(self, value: int, device: torch.device) -> list[int]:
        """Gather one integer from every rank."""
        return self.all_gather_columns(torch.tensor([[value]], device=device), self.size)[0].tolist()
