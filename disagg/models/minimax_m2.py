"""MiniMax-M2: queries and keys that are normed over all their heads at once, partial RoPE, and sigmoid routing."""

import torch
from torch import Tensor

from disagg.distributed.sharding import Shard
from disagg.kernels.interface import Linear, Routing, Rows
from disagg.models.llama import PartlyRotatedLlama
from disagg.models.mixtral import Mixtral


class MiniMaxM2(PartlyRotatedLlama, Mixtral):
    window = PartlyRotatedLlama.window  # unlike Mixtral, it has none

    def make_qkv(self, name: str, inputs: int, queries: Shard, keys: Shard) -> Linear:
        project, ranks = super().make_qkv(name, inputs, queries, keys), self.build.tp_group
        q_gain, k_gain = (
            self.build.weights.take(f"{name}.{part}_norm.weight", shard)
            for part, shard in (("q", queries), ("k", keys))
        )
        eps, sizes = self.config.rms_norm_eps, [len(queries), len(keys), len(keys)]

        def normed(x: Rows) -> Tensor:
            q, k, _ = (qkv := project(x)).split(sizes, dim=1)
            # Ranks hold equally many heads, so the mean of their means is right even if they share a KV head.
            means = ranks.all_reduce(torch.stack([part.float().square().mean(1, keepdim=True) for part in (q, k)]))
            scales = means.div_(ranks.size).add_(eps).rsqrt_()
            q.mul_(scales[0]).mul_(q_gain)
            k.mul_(scales[1]).mul_(k_gain)
            return qkv

        return normed

    def routing(self) -> Routing:
        return Routing(self.config.num_experts_per_tok, sigmoid=True, normalize=True)
