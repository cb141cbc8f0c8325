"""What the engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from torch import Tensor

from disagg.kernels.interface import AttentionMetadata, AttentionShape, Layer
from disagg.kernels.recurrence import StateShape


class Model(ABC):
    attention: AttentionShape
    head: Layer  # hidden states to logits
    windows: Sequence[int] = ()  # if any layer has a sliding window: that of each, and 0 for full attention
    state: StateShape | None = None  # of its recurrent layers, whose caches follow the others

    @abstractmethod
    def forward(self, tokens: Tensor, metadata: AttentionMetadata, caches: Iterable[Tensor]) -> Tensor:
        """The last hidden state of each of a step's tokens. It takes each layer's cache when it gets to that layer."""
