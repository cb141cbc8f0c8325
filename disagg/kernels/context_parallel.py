"""Attention when each of several ranks holds only some of a sequence's blocks.

Those ranks have the same KV head and different query heads. They gather each other's queries, and each attends with all
of them over its own blocks. Each partial result then returns to the rank that has its query head, which merges them by
their log-sum-exp. That takes two collectives, whose sizes do not depend on the context's length.
"""

from typing import Any, cast

import torch
from torch import Tensor

from disagg.config.parallelism import LSE_BYTES
from disagg.distributed.collectives import RankGroup
from disagg.kernels.interface import AttentionMetadata, Kernels


def over_context_ranks(kernels: Kernels, ranks: RankGroup) -> Kernels:
    return kernels if ranks.size == 1 else cast(Kernels, _ContextParallel(kernels, ranks))


class _ContextParallel:
    def __init__(self, kernels: Kernels, ranks: RankGroup) -> None:
        self._kernels, self._ranks = kernels, ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def attend(
        self,
        q: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> Tensor:
        assert not window and sinks is None and not soft_cap, "only models with windows have these"
        ranks, (tokens, heads, _) = self._ranks, q.shape
        queries = ranks.all_gather(q).transpose(0, 1)
        partial, lse = self._kernels.attend_partial(queries, cache, metadata, scale)
        width = partial.shape[-1]
        parts = q.new_empty(ranks.size, tokens, heads, width + LSE_BYTES // q.itemsize)
        self._kernels.group_partials(partial, lse, *_views(parts, width))
        return self._kernels.merge_partials(*_views(ranks.all_to_all(parts), width), metadata)

    def attend_latent(
        self, q: Tensor, q_rotary: Tensor, up: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float
    ) -> Tensor:
        (tokens, heads, key), layout = q.shape, metadata.layout
        absorbed, out = q.new_empty(tokens, heads, layout.head_dim), q.new_empty(tokens, heads, up.shape[1] - key)
        latents = self.attend(self._kernels.project_heads(q, up[:, :key], absorbed, q_rotary), cache, metadata, scale)
        return self._kernels.project_heads(latents, up[:, key:].mT, out)


def _views(parts: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The partial results, and their log-sum-exp."""
    return parts[..., :width], parts[..., width:].view(torch.float32)[..., 0]
