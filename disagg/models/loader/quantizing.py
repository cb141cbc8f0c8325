"""`--quantization fp8`: a 16-bit checkpoint's matrices are quantised as they load, with a scale for each output."""

from collections.abc import Callable, Iterator

from torch import Tensor

from disagg.distributed.sharding import Dimension, full_size, local_part
from disagg.kernels.quantized import FP8, FP8_MAX, MIN_SCALE
from disagg.models.loader.formats import FLOATS, Codes
from disagg.models.loader.schemes import Scheme
from disagg.models.loader.unpacking import row_chunks, send
from disagg.models.loader.weights import CheckpointWeights, Weights


class QuantizingWeights(CheckpointWeights):
    scheme = Weights.scheme  # which goes by the layer's name, since no tensor is marked as quantised

    def codes(self, name: str, scheme: Scheme, outputs: Dimension, inputs: Dimension) -> Iterator[Codes]:
        matrix = self.read(f"{name}.weight", (full_size(outputs), full_size(inputs)), FLOATS)
        return self._quantize(matrix, outputs, inputs)

    def fused_codes(
        self, name: str, scheme: Scheme, count: int, outputs: Dimension, inputs: Dimension
    ) -> Callable[[int], Iterator[Codes]]:
        stack = self.read(name, (count, full_size(outputs), full_size(inputs)), FLOATS)
        return lambda index: self._quantize(stack[index], outputs, inputs)

    def _quantize(self, matrix: Tensor, outputs: Dimension, inputs: Dimension) -> Iterator[Codes]:
        """A scale covers a whole row, so that workers with any number of ranks hold the same weights."""
        for rows in row_chunks(outputs, full_size(inputs)):
            values = send(matrix[rows.start : rows.stop], self.device).float()
            scales = values.abs().amax(dim=1, keepdim=True).div_(FP8_MAX).clamp_(min=MIN_SCALE)
            yield Codes((local_part(values, inputs) / scales).to(FP8), scales, None)
