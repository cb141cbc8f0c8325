"""Every kernel in Triton.

Nothing may compile while serving, so no argument that changes from step to step is a constant or is specialised on.
"""

from disagg.kernels.gpu.convolve import gated_norm
from disagg.kernels.gpu.experts import experts
from disagg.kernels.gpu.gqa import attend
from disagg.kernels.gpu.mla import attend_latent
from disagg.kernels.gpu.packed import packed_linear
from disagg.kernels.gpu.plan import Planner as planner
from disagg.kernels.gpu.recurrence import recur
from disagg.kernels.gpu.routing import route
from disagg.kernels.gpu.rows import copy_rows, gated_silu, linear, rms_norm
from disagg.kernels.gpu.sampling import sample
from disagg.kernels.gpu.write import write_kv, write_latent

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
