"""The Triton implementation of `Kernels`.

Nothing may compile while serving, so an argument that changes from step to step is never a constant and is never
specialised on.
"""

import torch

from disagg.kernels.gpu.attention.gqa import attend
from disagg.kernels.gpu.attention.mla import attend_latent
from disagg.kernels.gpu.attention.partial import attend_partial, group_partials, merge_partials
from disagg.kernels.gpu.attention.partial_plan import PartialPlanner
from disagg.kernels.gpu.attention.plan import Planner as DensePlanner
from disagg.kernels.gpu.attention.write import rotate_queries, write_kv, write_latent
from disagg.kernels.gpu.gemm.by_head import project_heads
from disagg.kernels.gpu.gemm.linear import linear, quantized_linear
from disagg.kernels.gpu.linear_attention.convolve import gated_norm
from disagg.kernels.gpu.linear_attention.recurrence import recur
from disagg.kernels.gpu.moe.experts import experts
from disagg.kernels.gpu.moe.routing import route
from disagg.kernels.gpu.ngrams import look_back, look_up
from disagg.kernels.gpu.rows import activate, copy_rows, rms_norm
from disagg.kernels.gpu.sampling import sample
from disagg.kernels.gpu.side_stream import side_stream
from disagg.kernels.gpu.sparse.attend import attend_picked, attend_picked_latent
from disagg.kernels.gpu.sparse.pick import pick_keys
from disagg.kernels.gpu.sparse.plan import SparsePlanner
from disagg.kernels.gpu.sparse.write import write_index
from disagg.kernels.gpu.streams import add_to_streams, mix_streams
from disagg.kernels.interface import AttentionShape, Planner
from disagg.kernels.reference.attention import prepare_up

KV_FORMATS = "disagg.kernels.gpu.kv_quant"

__all__ = [
    "activate",
    "add_to_streams",
    "attend",
    "attend_latent",
    "attend_partial",
    "attend_picked",
    "attend_picked_latent",
    "copy_rows",
    "experts",
    "gated_norm",
    "group_partials",
    "linear",
    "look_back",
    "look_up",
    "merge_partials",
    "mix_streams",
    "pick_keys",
    "planner",
    "prepare_up",
    "project_heads",
    "quantized_linear",
    "recur",
    "rms_norm",
    "rotate_queries",
    "route",
    "sample",
    "side_stream",
    "write_index",
    "write_kv",
    "write_latent",
]


def planner(shape: AttentionShape, max_seqs: int, max_tokens: int, device: torch.device) -> Planner:
    kind = SparsePlanner if shape.index else PartialPlanner if shape.layout.context_ranks > 1 else DensePlanner
    return kind(shape, max_seqs, max_tokens, device)
