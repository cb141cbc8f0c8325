"""An indexer's keys and picks. The picks become the masks of dense attention, so here they save no work."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import AttentionMetadata, IndexRule, IndexShape, Rotary
from disagg.kernels.quantized import FP8
from disagg.kernels.reference.fp8 import FP8_MAX, MIN_SCALE
from disagg.kernels.reference.rows import rms_norm
from disagg.kernels.reference.write import rotate

QUERY_CODE_UNIT = 128.0  # a query is scaled so that its largest channel lies between this and twice this


def write_index(q: Tensor, k: Tensor, cache: Tensor, metadata: AttentionMetadata, rule: IndexRule) -> Tensor:
    pooled, positions, slots = rule.shape.pooled, metadata.positions, metadata.slot_mapping
    if pooled > 1:
        _store(k, cache, slots, rule.shape)
        means = torch.empty_like(k)
        for bucket in metadata.plan:
            members = (positions[bucket.tokens, None] - torch.arange(pooled, device=k.device)).clamp(min=0)
            keys = _load(cache, bucket.slots[:, None].take_along_dim(members, dim=2), rule.shape)
            means[bucket.tokens] = keys.mean(dim=2).to(k.dtype)
        is_last = positions % pooled == pooled - 1
        k, slots, positions = means[is_last], slots[is_last], positions[is_last] - (pooled - 1)
    if rule.key_bias is None:
        k = rms_norm(k, rule.key_norm)[0]
    else:
        k = F.layer_norm(k, k.shape[1:], rule.key_norm.weight, rule.key_bias, rule.key_norm.eps)
    _store(_rotate_first(k[:, None], rule.rotary, positions)[:, 0], cache, slots, rule.shape)
    return _rotate_first(rms_norm(q, rule.query_norm)[0] if rule.query_norm else q, rule.rotary, metadata.positions)


def pick_keys(q: Tensor, weights: Tensor | None, cache: Tensor, metadata: AttentionMetadata, shape: IndexShape) -> None:
    pooled, queries = shape.pooled, _rounded_to_fp8(q) if shape.layout.format == "fp8" else q
    for bucket in metadata.plan:
        keys = _load(cache, bucket.slots[:, pooled - 1 :: pooled], shape)
        scores = keys.new_zeros(*bucket.tokens.shape, keys.shape[1])
        for head in range(q.shape[1]):
            own = (queries[bucket.tokens, head].float() @ keys.mT).relu_()
            scores += own if weights is None else own * weights[bucket.tokens, head, None]
        lengths = metadata.positions[bucket.tokens, None] + 1
        positions = torch.arange(bucket.slots.shape[1], device=q.device)
        scores.masked_fill_(positions[: keys.shape[1]] >= lengths // pooled, -torch.inf)
        best = scores.argsort(dim=2, descending=True, stable=True)[..., : shape.budget // pooled]
        is_picked = F.pad(torch.zeros_like(scores, dtype=torch.bool).scatter_(2, best, True), (0, 1))
        is_seen = (is_picked[..., positions // pooled] | (positions >= lengths - lengths % pooled)) & (
            positions < lengths
        )
        bucket.masks[0] = torch.where(is_seen, 0.0, -torch.inf).to(q.dtype)[:, None]


def views(cache: Tensor, shape: IndexShape) -> tuple[Tensor, Tensor | None]:
    """View the cache as its keys, `[block, token, head_dim]`, and as their scales if they are the bytes of FP8."""
    if cache.dtype != torch.uint8:
        return cache[:, 0, 0], None
    size, rows = shape.layout.block_size, cache[:, 0]
    return rows[:, : size * shape.layout.head_dim].unflatten(1, (size, -1)), rows[:, -4 * size :].view(torch.float32)


def _rounded_to_fp8(q: Tensor) -> Tensor:
    """Beside FP8 keys the queries are FP8 too, as in DeepSeek's own kernels. Each head's scale is a power of two."""
    largest = q.float().abs().amax(dim=2, keepdim=True).clamp(min=2.0**-100)
    scales = torch.exp2(largest.frexp().exponent - 1.0) / QUERY_CODE_UNIT
    return (q / scales).to(FP8).float() * scales


def _store(k: Tensor, cache: Tensor, slots: Tensor, shape: IndexShape) -> None:
    (keys, scales), places = views(cache, shape), (slots // shape.layout.block_size, slots % shape.layout.block_size)
    if scales is not None:
        scales[places] = scale = (k.float().abs().amax(dim=1) / FP8_MAX).clamp(min=MIN_SCALE)
        k = (k / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
    keys[places] = k


def _load(cache: Tensor, slots: Tensor, shape: IndexShape) -> Tensor:
    (keys, scales), places = views(cache, shape), (slots // shape.layout.block_size, slots % shape.layout.block_size)
    return keys[places].float() if scales is None else keys[places].view(FP8).float() * scales[places][..., None]


def _rotate_first(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    width = rotary.table.shape[1]
    return torch.cat([rotate(x[..., :width], rotary, positions), x[..., width:]], dim=-1)
