"""Paged attention as a gather and a dense matmul, for one bucket of similarly sized sequences at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels import stripes
from disagg.kernels.interface import AttentionMetadata, AttentionShape, Ints, SharedPrefix, Spans
from disagg.protocol.layout import KVLayout

_SHORT_CONTEXT = 256  # padding up to this length costs less than another bucket would
_BUCKET_KEYS = 32768  # bounds the gathered copy
_MOST_SCORES = 2**22


@dataclass(frozen=True, slots=True)
class Bucket:
    """Sequences that are padded to the same numbers of queries and keys, by repeating the last of each."""

    tokens: Tensor  # [sequence, query]: rows of the step
    slots: Tensor  # [sequence, key]
    rows: Tensor  # [part, sequence, head, key], flat: vectors of the pool, counted from the layer's first
    masks: dict[int, Tensor]  # by window: [sequence, 1, query, key], to add to the scores


Gather = Callable[[Tensor, Bucket, KVLayout], Tensor]  # gives [part, sequence, head, key, head_dim]


def bucket_by_size(spans: Spans) -> Iterator[Ints]:
    contexts = spans.starts + spans.counts
    octaves = np.ceil(np.log2([spans.counts, np.maximum(contexts, _SHORT_CONTEXT)])).T
    for octave in np.unique(octaves, axis=0):
        members = np.flatnonzero((octaves == octave).all(axis=1))
        at_once = max(1, _BUCKET_KEYS // int(contexts[members].max()))
        yield from (members[i : i + at_once] for i in range(0, len(members), at_once))


class Planner:
    reads_block_tables = True

    def __init__(self, shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> None:
        self._shape = shape
        self._device = device

    def find_shared_prefixes(self, spans: Spans) -> Sequence[SharedPrefix]:
        return ()

    def plan(self, spans: Spans, graph_tokens: int | None = None) -> Any:
        return [self._bucket(spans, members) for members in bucket_by_size(spans)]

    def _bucket(self, spans: Spans, members: Ints) -> Bucket:
        layout = self._shape.layout
        layers, heads, parts, size, _ = layout.block_shape
        starts, counts = spans.starts[members, None], spans.counts[members, None]
        queries = np.minimum(np.arange(counts.max()), counts - 1)
        # The blocks before the widest window may have been freed.
        oldest = 0 * starts if 0 in self._shape.windows else np.maximum(starts + 1 - max(self._shape.windows), 0)
        ends = np.maximum(stripes.own_keys(starts + counts, layout), 1)
        keys = oldest + np.arange((ends - oldest).max())
        # Padding reads a written slot: an unwritten one may hold NaN, which no mask would hide.
        written = np.minimum(keys, ends - 1)
        blocks = spans.block_tables[spans.request_indices[members, None], written // size].astype(np.int64)
        first = blocks * (layers * heads * parts * size) + written % size
        within = (np.arange(heads) * parts + np.arange(parts)[:, None]) * size
        rows = first[None, :, None, :] + within[:, None, :, None]
        positions = stripes.positions_of(keys, layout)
        age = self._tensor((starts + queries)[:, None, :, None]) - self._tensor(positions[:, None, None])
        masks = {window: self._mask((age >= 0) & (age < (window or 2**30))) for window in self._shape.windows}
        if not self._shape.causal:
            masks[0] = self._mask((self._tensor(keys) < self._tensor(starts + counts))[:, None, None])
        places = spans.offsets[members, None] + queries, blocks * size + written % size, rows.ravel()
        tokens, slots, vectors = map(self._tensor, places)
        return Bucket(tokens, slots, vectors, masks)

    def _mask(self, visible: Tensor) -> Tensor:
        return torch.where(visible, 0.0, -torch.inf).to(getattr(torch, self._shape.layout.dtype))

    def _tensor(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _gather(cache: Tensor, bucket: Bucket, layout: KVLayout) -> Tensor:
    blocks, heads, parts, size, head_dim = cache.shape
    if cache.stride(0) != math.prod(layout.block_shape) or not cache[0].is_contiguous():  # it shares its rows
        return cache[bucket.slots // size, :, :, bucket.slots % size].permute(3, 0, 2, 1, 4)
    # One layer is a strided view of the pool. As a list of vectors with gaps, it can be gathered in one call.
    vectors = cache.as_strided(
        ((blocks - 1) * cache.stride(0) // head_dim + heads * parts * size, head_dim), (head_dim, 1)
    )
    return vectors.index_select(0, bucket.rows).view(parts, len(bucket.tokens), heads, -1, head_dim)


def dense(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, sinks: Tensor | None = None, soft_cap: float = 0.0
) -> Tensor:
    """Attend with `[sequence, query, head, head_dim]` over `[sequence, KV head, key, head_dim]`."""
    if sinks is not None or soft_cap:
        return _step_by_step(q, k, v, mask, scale, sinks, soft_cap)
    sequences, queries, _, head_dim = q.shape
    # With one query, the heads that share a KV head can be treated as its queries, so the keys are read once.
    grouped = q.view(sequences, k.shape[1], -1, head_dim) if queries == 1 else q.transpose(1, 2)
    result = F.scaled_dot_product_attention(grouped, k, v, mask, scale=scale, enable_gqa=queries > 1)
    return result.reshape(sequences, 1, -1, head_dim) if queries == 1 else result.transpose(1, 2)


def _step_by_step(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, sinks: Tensor | None, soft_cap: float
) -> Tensor:
    """Attention with what torch's own lacks. It takes a few queries at a time, since it keeps all of their scores."""
    k, v, kv_heads, results = k.float(), v.float(), k.shape[1], []
    at_once = max(_MOST_SCORES // (len(q) * q.shape[2] * k.shape[2]), 1)
    for some, their_mask in zip(q.split(at_once, dim=1), mask.split(at_once, dim=2), strict=True):
        scores = torch.einsum("sqhgd,shkd->shgqk", some.float().unflatten(2, (kv_heads, -1)) * scale, k)
        if soft_cap:
            scores.div_(soft_cap).tanh_().mul_(soft_cap)
        lse = scores.add_(their_mask[:, :, None]).logsumexp(dim=-1, keepdim=True)
        if sinks is not None:
            lse = torch.logaddexp(lse, sinks.view(kv_heads, -1, 1, 1))
        results.append(torch.einsum("shgqk,shkd->sqhgd", scores.sub_(lse).exp_(), v))
    return torch.cat(results, dim=1).flatten(2, 3).to(q.dtype)


def attend(
    q: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
    soft_cap: float = 0.0,
    gather: Gather = _gather,
) -> Tensor:
    out = q.new_empty(q.shape)
    for bucket in metadata.plan:
        kv = gather(cache, bucket, metadata.layout)
        out[bucket.tokens] = dense(q[bucket.tokens], kv[0], kv[-1], bucket.masks[window], scale, sinks, soft_cap)
    return out


def attend_latent(
    q: Tensor,
    q_rotary: Tensor,
    up: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    scale: float,
    attend: Callable[[Tensor, Tensor, AttentionMetadata, float], Tensor] = attend,
) -> Tensor:
    # With the up-projections absorbed, MLA is attention over one head whose entry is both key and value.
    key_up, value_up = up[:, : q.shape[-1]], up[:, q.shape[-1] :]
    absorbed = torch.cat([torch.einsum("thk,hkl->thl", q, key_up), q_rotary], dim=-1)
    latents = attend(absorbed, cache, metadata, scale)[..., : metadata.layout.latent_dim]
    return torch.einsum("thl,hvl->thv", latents, value_up)


def attend_partial(
    q: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float, gather: Gather = _gather
) -> tuple[Tensor, Tensor]:
    q, layout = q.flatten(1, 2), metadata.layout
    out, lse = q.new_empty(*q.shape[:2], layout.latent_dim), q.new_empty(q.shape[:2], dtype=torch.float32)
    for bucket in metadata.plan:
        kv = gather(cache, bucket, layout)
        values = kv[-1, ..., : layout.latent_dim]
        out[bucket.tokens], lse[bucket.tokens] = dense_partial(q[bucket.tokens], kv[0], values, bucket.masks[0], scale)
    return out, lse


def dense_partial(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """As `dense`, with log2 of each softmax's denominator. Ranks that divide a context have only one KV head."""
    k, v, results, totals = k[:, 0].float(), v[:, 0].float(), [], []
    at_once = max(_MOST_SCORES // (len(q) * q.shape[2] * k.shape[1]), 1)
    for some, their_mask in zip(q.split(at_once, dim=1), mask[:, 0].split(at_once, dim=1), strict=True):
        scores = torch.einsum("sqhd,skd->sqhk", some.float() * scale, k).add_(their_mask[:, :, None])
        totals.append(total := scores.logsumexp(dim=-1))
        results.append(torch.einsum("sqhk,skd->sqhd", scores.sub_(total[..., None]).exp_(), v))
    return torch.cat(results, dim=1).to(q.dtype), torch.cat(totals, dim=1) / math.log(2)


def group_partials(partials: Tensor, lse: Tensor, grouped: Tensor, grouped_lse: Tensor) -> None:
    for destination, source in ((grouped, partials), (grouped_lse, lse)):
        destination.copy_(source.unflatten(1, (len(grouped), -1)).transpose(0, 1))


def merge_partials(partials: Tensor, lse: Tensor, metadata: AttentionMetadata) -> Tensor:
    first_positions = torch.arange(len(partials), device=lse.device) * metadata.layout.block_size
    is_empty = (first_positions[:, None] > metadata.positions)[..., None]
    weights = (lse.masked_fill(is_empty, -torch.inf) * math.log(2)).softmax(dim=0)
    return (partials.masked_fill(is_empty[..., None], 0) * weights[..., None]).sum(dim=0).to(partials.dtype)


def project_heads(x: Tensor, weights: Tensor, out: Tensor, appended: Tensor | None = None) -> Tensor:
    outputs = weights.shape[2]
    torch.bmm(x.transpose(0, 1), weights, out=out[..., :outputs].transpose(0, 1))
    if appended is not None:
        out[..., outputs:] = appended
    return out


def prepare_up(up: Tensor) -> Tensor:
    return up
