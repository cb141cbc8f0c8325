"""The reference implementation of `Kernels`, in plain, batched torch."""

from disagg.kernels.reference.attention import Planner as planner
from disagg.kernels.reference.attention import (
    attend,
    attend_latent,
    attend_partial,
    group_partials,
    merge_partials,
    prepare_up,
    project_heads,
)
from disagg.kernels.reference.experts import experts, route, side_stream
from disagg.kernels.reference.indexer import pick_keys, write_index
from disagg.kernels.reference.ngrams import look_back, look_up
from disagg.kernels.reference.quantized import quantized_linear
from disagg.kernels.reference.recurrence import gated_norm, recur
from disagg.kernels.reference.rows import activate, copy_rows, linear, rms_norm
from disagg.kernels.reference.sampling import sample
from disagg.kernels.reference.streams import add_to_streams, mix_streams
from disagg.kernels.reference.write import rotate_queries, write_kv, write_latent

KV_FORMATS = __name__

attend_picked, attend_picked_latent = attend, attend_latent  # `pick_keys` has put its picks in their masks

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
