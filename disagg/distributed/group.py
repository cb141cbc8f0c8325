"""The ranks of one tensor-parallel worker, and what each owns."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Ranks wait for each other while they load, which may mean a download. A dead one is noticed by other means.
_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True, slots=True)
class Share:
    """A tensor's dimension of which this rank owns a part. It may be `copies` such dimensions end to end."""

    total: int
    own: range
    copies: int = 1

    def __len__(self) -> int:
        return len(self.own) * self.copies

    def of_width(self, width: int) -> "Share":
        """From heads to their channels."""
        return Share(self.total * width, range(self.own.start * width, self.own.stop * width), self.copies)

    def repeated(self, copies: int) -> "Share":
        return Share(self.total, self.own, copies)


Dimension = int | Share | tuple[Share, ...]  # a tuple is stretches end to end, each split over the ranks apart


def _stretches(dimension: Dimension) -> list[Share]:
    if isinstance(dimension, int):
        return [Share(dimension, range(dimension))]
    shares = (dimension,) if isinstance(dimension, Share) else dimension
    return [share.repeated(1) for share in shares for _ in range(share.copies)]


def own_size(dimension: Dimension) -> int:
    return sum(map(len, _stretches(dimension)))


def whole_size(dimension: Dimension) -> int:
    return sum(share.total for share in _stretches(dimension))


def own_ranges(dimension: Dimension) -> Iterator[range]:
    first = 0
    for share in _stretches(dimension):
        yield range(first + share.own.start, first + share.own.stop)
        first += share.total


def own_part(whole: Tensor, *shape: Dimension) -> Tensor:
    """`shape` is that of the last dimensions."""
    for axis, dimension in enumerate(shape, -len(shape)):
        if own_size(dimension) < whole_size(dimension):
            parts = [whole.narrow(axis, own.start, len(own)) for own in own_ranges(dimension)]
            whole = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
    return whole


class Group:
    """Alone, every collective does nothing. It is not torch's default group, so a process may hold several."""

    def __init__(self, rank: int = 0, size: int = 1, backend: Any = None) -> None:
        self.rank, self.size, self._backend = rank, size, backend

    @classmethod
    def join(cls, rendezvous: str, rank: int, devices: list[torch.device]) -> "Group":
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
        group.exchange(0, device)  # NCCL connects on first use, which must precede any measuring or capture
        return group

    def share(self, total: int) -> Share:
        return Share(total, range(total * self.rank // self.size, total * (self.rank + 1) // self.size))

    def sum(self, x: Tensor) -> Tensor:
        if self._backend is not None:
            self._backend.allreduce([x]).wait()
        return x

    def wait_for_all(self, device: torch.device) -> None:
        """Later work on the device follows all that every rank has launched. On a GPU the host does not wait."""
        if self._backend is not None:
            self.sum(torch.zeros(1, device=device))

    def broadcast(self, x: Tensor) -> None:
        """From the first rank."""
        if self._backend is not None:
            self._backend.broadcast([x]).wait()

    def gather_columns(self, x: Tensor, total: int) -> Tensor:
        """Join each rank's `share(total)` of the columns."""
        if self._backend is None:
            return x
        widths = [len(Group(rank, self.size).share(total)) for rank in range(self.size)]
        parts = x.new_empty(self.size, len(x), max(widths))
        padded = x if x.shape[1] == max(widths) else torch.nn.functional.pad(x, (0, max(widths) - x.shape[1]))
        self._backend._allgather_base(parts.flatten(0, 1), padded).wait()
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def exchange(self, value: int, device: torch.device) -> list[int]:
        """Every rank's value."""
        return self.gather_columns(torch.tensor([[value]], device=device), self.size)[0].tolist()
