"""Which part of a tensor each tensor-parallel rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Shard:
    """This rank's range of one dimension of a tensor.

    A fused tensor, such as a merged gate and up projection, has `copies` such dimensions end to end.
    """

    total: int
    local: range
    copies: int = 1

    def __len__(self) -> int:
        return len(self.local) * self.copies

    def channels(self, head_dim: int) -> "Shard":
        """Turn a shard of heads into the shard of their channels."""
        return Shard(self.total * head_dim, range(self.local.start * head_dim, self.local.stop * head_dim), self.copies)

    def repeated(self, copies: int) -> "Shard":
        return Shard(self.total, self.local, copies)


# An int is not sharded. A tuple is several sections end to end, each of which is sharded separately.
Dimension = int | Shard | tuple[Shard, ...]


def _sections(dimension: Dimension) -> list[Shard]:
    if isinstance(dimension, int):
        return [Shard(dimension, range(dimension))]
    shards = (dimension,) if isinstance(dimension, Shard) else dimension
    return [shard.repeated(1) for shard in shards for _ in range(shard.copies)]


def local_size(dimension: Dimension) -> int:
    return sum(map(len, _sections(dimension)))


def full_size(dimension: Dimension) -> int:
    return sum(shard.total for shard in _sections(dimension))


def local_ranges(dimension: Dimension) -> Iterator[range]:
    """The indices of the full dimension that this rank holds."""
    first = 0
    for shard in _sections(dimension):
        yield range(first + shard.local.start, first + shard.local.stop)
        first += shard.total


def local_part(tensor: Tensor, *shape: Dimension) -> Tensor:
    """Cut this rank's part out of a full tensor, whose last dimensions are `shape`."""
    for axis, dimension in enumerate(shape, -len(shape)):
        if local_size(dimension) < full_size(dimension):
            parts = [tensor.narrow(axis, local.start, len(local)) for local in local_ranges(dimension)]
            tensor = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
    return tensor
