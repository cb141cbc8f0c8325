"""Programmatic dependent launch (PDL), with which a kernel starts while those before it still run.

Until a kernel has called `wait_for_earlier_kernels`, it may read only weights and what the host has uploaded, and it
may write nothing. Every program must make that call, even one with no work, since the next kernel takes this one's end
to mean that all earlier ones have ended.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from disagg.kernels.gpu.hardware import hardware


def pdl_arguments(device: torch.device) -> dict[str, bool]:
    """The launch arguments of a kernel that takes `USE_PDL`."""
    return {"USE_PDL": True, "launch_pdl": True} if hardware(device).has_pdl else {"USE_PDL": False}


@triton.jit
def wait_for_earlier_kernels(USE_PDL: tl.constexpr) -> None:
    """It first lets the next kernel start, so that a GEMV can load its weights while a few small kernels run."""
    if USE_PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def wait_then_let_next_start(USE_PDL: tl.constexpr) -> None:
    """After a kernel that waits in this way, the next one may also read what any kernel before this one wrote."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Start to bring the 128-byte lines at these addresses into the L2 cache, for use after the wait."""
    if USE_PDL:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)
