"""FlashInfer's attention over the same blocks as ours. Each layer's cache is contiguous, as it prefers."""

from collections.abc import Callable

import flashinfer
import numpy as np
import torch
from torch import Tensor

from disagg.kernels.interface import AttentionShape, Spans

Attention = Callable[[Tensor, Tensor], Tensor]  # queries, and a cache from `relayout`


def relayout(cache: Tensor) -> Tensor:
    """[block, head, part, token, width] to [block, part, head, token, width]."""
    return cache.transpose(1, 2).contiguous()


def _ints(values: object) -> Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.int32, device="cuda")


def _pages(spans: Spans, size: int) -> tuple[Tensor, Tensor, Tensor]:
    lengths = spans.starts + spans.counts
    counts = -(-lengths // size)
    blocks = np.concatenate(
        [spans.block_tables[index, :count] for index, count in zip(spans.request_indices, counts, strict=True)]
    )
    return _ints([0, *np.cumsum(counts)]), _ints(blocks), _ints((lengths - 1) % size + 1)


def _workspace() -> Tensor:
    return torch.zeros(2**28, dtype=torch.uint8, device="cuda")


def decodes(shape: AttentionShape, spans: Spans) -> list[Attention]:
    """With tensor cores and without. The faster is the baseline."""
    layout, variants = shape.layout, []
    for tensor_cores in (True, False):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), "HND", use_tensor_cores=tensor_cores)
        sizes = shape.query_heads, layout.heads, layout.head_dim, layout.block_size
        wrapper.plan(*_pages(spans, layout.block_size), *sizes, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16)
        variants.append(wrapper.run)
    return variants


def prefill(shape: AttentionShape, spans: Spans) -> Attention:
    layout = shape.layout
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "HND", backend="fa3")
    sizes = shape.query_heads, layout.heads, layout.head_dim, layout.block_size
    queries = _ints([0, *np.cumsum(spans.counts)])
    wrapper.plan(queries, *_pages(spans, layout.block_size), *sizes, causal=True, q_data_type=torch.bfloat16)
    return wrapper.run


def latent_decodes(shape: AttentionShape, spans: Spans, scale: float) -> list[Attention]:
    """Its FlashAttention-3 and -2 kernels. The queries are absorbed, with their rotary part at the end."""
    layout, variants = shape.layout, []
    widths = [layout.latent_dim, layout.rope_head_dim]
    for backend in ("fa3", "fa2"):
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend=backend)
        starts, blocks, _ = _pages(spans, layout.block_size)
        wrapper.plan(
            _ints(np.arange(len(spans.request_indices) + 1)), starts, blocks, _ints(spans.starts + 1),
            shape.query_heads, *widths, layout.block_size, False, scale, torch.bfloat16, torch.bfloat16,
        )  # fmt: skip
        variants.append(lambda q, cache, run=wrapper.run: run(*q.split(widths, -1), *cache[:, 0, 0].split(widths, -1)))
    return variants
