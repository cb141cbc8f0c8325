"""RoPE on only the first channels of each head.

The kernels rotate pairs that lie half a head apart, so the channels of queries and keys are put in such an order. Both
get the same order, which leaves their dot products as they were.
"""

import torch
from torch import Tensor

from disagg.kernels.interface import Rotary
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import Config


def partial_rotary(config: Config, build: Builder, head_dim: int) -> tuple[Rotary, Tensor]:
    """The rotary table, and the order of a head's channels that goes with it."""
    rotary_dim = int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))
    rotated, others = torch.arange(rotary_dim), torch.arange(rotary_dim, head_dim)
    order = torch.cat([rotated.view(2, -1), others.view(2, len(others) // 2)], dim=1).flatten()
    return build.rotary(config, rotary_dim, partial=True), order.to(build.weights.device)


def qkv_order(order: Tensor, query_heads: int, kv_heads: int, query_stride: int = 1) -> Tensor:
    """The order for a whole QKV projection, of whose first heads only one in `query_stride` is a query."""
    head_dim, first_key = len(order), query_stride * query_heads
    heads = torch.cat([torch.arange(0, first_key, query_stride), first_key + torch.arange(kv_heads)]).to(order.device)
    values = (first_key + kv_heads) * head_dim + torch.arange(kv_heads * head_dim, device=order.device)
    return torch.cat([(head_dim * heads[:, None] + order).flatten(), values])
