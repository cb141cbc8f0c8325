"""The one layout in which quantised weights are kept, whatever wrote them."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
GROUP_SIZES = (128, 64, 32)
LARGEST_CODE = 448.0  # of FP8
LEAST_SCALE = 1e-20  # nothing is divided by less


@dataclass(frozen=True, slots=True)
class QuantizedMatrix:
    """An `[out, in]` matrix whose weights are `(code - zero) * scale`. Experts add a leading dimension to all.

    The inputs are cut into groups of one of `GROUP_SIZES`, and the last is padded. A group's codes for all outputs lie
    together, so a kernel's tile is one stretch of memory. At 4 bits the low halves of a group's bytes are the first
    half of its inputs: each half is then a matrix of its own, and nothing has to be interleaved.
    """

    codes: Tensor  # [group, out, byte]: FP8, or uint8 with two codes each
    # [group, out, 1] in float32, or at 4 bits [group, out, 2] in the model's type: the scale and the zero. They are
    # side by side since a kernel can fetch nothing ahead that is under four bytes. One row may serve all groups.
    scales: Tensor
    order: Tensor | None  # int32 [place]: the input that each place is for, or -1; None is their own order
    narrow_inputs: bool  # whether activations are quantised to FP8, a token at a time

    @property
    def is_fp8(self) -> bool:
        return self.codes.dtype == FP8

    @property
    def groups(self) -> int:
        return self.codes.shape[-3]

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def group_size(self) -> int:
        return self.codes.shape[-1] * (1 if self.is_fp8 else 2)

    def __getitem__(self, expert: int) -> "QuantizedMatrix":
        order = None if self.order is None else self.order[expert]
        return QuantizedMatrix(self.codes[expert], self.scales[expert], order, self.narrow_inputs)


Matrix = Tensor | QuantizedMatrix
