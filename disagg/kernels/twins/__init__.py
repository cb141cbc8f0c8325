"""Every kernel in plain, batched torch."""

from disagg.kernels.twins.attention import Planner as planner
from disagg.kernels.twins.attention import attend, attend_latent
from disagg.kernels.twins.experts import experts, route
from disagg.kernels.twins.rows import gated_silu, linear, rms_norm
from disagg.kernels.twins.sampling import sample
from disagg.kernels.twins.write import write_kv, write_latent

__all__ = [
    "attend",
    "attend_latent",
    "experts",
    "gated_silu",
    "linear",
    "planner",
    "rms_norm",
    "route",
    "sample",
    "write_kv",
    "write_latent",
]
