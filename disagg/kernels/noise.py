"""Counter-based random bits: the same on every device, in every batch and in any order."""

import torch
from torch import Tensor

# The multipliers of the "lowbias32" integer hash (Chris Wellons' search), whose shifts are 16, 15 and 16.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)


def _mix(x: Tensor) -> Tensor:
    # torch has no unsigned shifts: int32 wraps the same way, and a mask undoes the sign.
    x = (x ^ ((x >> 16) & 0xFFFF)) * MULTIPLIERS[0]
    x = (x ^ ((x >> 15) & 0x1FFFF)) * (MULTIPLIERS[1] - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)


def uniform(counters: Tensor, key0: Tensor | int, key1: Tensor | int) -> Tensor:
    """A random float32 in (0, 1] for each int32 counter. The values are spaced most finely near 0."""
    bits = _mix(_mix(counters ^ key0) + key1)
    return (((bits >> 1) & 0x7FFFFFFF).to(torch.float32) + 0.5) * 2.0**-31
