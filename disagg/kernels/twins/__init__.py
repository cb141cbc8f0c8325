"""Every kernel in plain, batched torch."""

from disagg.kernels.twins.attention import Planner as planner
from disagg.kernels.twins.attention import attend, attend_latent
from disagg.kernels.twins.experts import experts, route
from disagg.kernels.twins.packed import packed_linear
from disagg.kernels.twins.recurrence import gated_norm, recur
from disagg.kernels.twins.rows import copy_rows, gated_silu, linear, rms_norm
from disagg.kernels.twins.sampling import sample
from disagg.kernels.twins.write import write_kv, write_latent

__all__ = [
    "attend",
    "attend_latent",
    "copy_rows",
    "experts",
    "gated_norm",
    "gated_silu",
    "linear",
    "packed_linear",
    "planner",
    "recur",
    "rms_norm",
    "route",
    "sample",
    "write_kv",
    "write_latent",
]
