"""The tensors in which each library saves a quantised layer, read into one form."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from disagg.kernels.packed import FP8
from disagg.models.group import Dimension, own_part, own_ranges, whole_size
from disagg.models.schemes import Scheme
from disagg.protocol.errors import DisaggError

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
MIDDLE_CODE = 8  # the zero of symmetric 4-bit weights
# A layer that has one of these after its name is quantised. The last is of fused experts.
MARKS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_scale_inv")
# Activations and KV get their scales as they come, so those that were calibrated are not needed.
EXTRAS = r".*[._](input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|.*\.weight_shape"

_WORDS = (torch.int32,)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of its eight codes is


class Codes(NamedTuple):
    """A rank's part of a matrix. The scales are those of its outputs, for the groups of all ranks."""

    values: Tensor  # [out, in]: FP8, or uint8 from 0 to 15
    scales: Tensor  # [out, group]
    zeros: Tensor | None  # as the scales, at 4 bits


class Tensors(Protocol):
    source: str

    def has(self, name: str) -> bool: ...

    def dtype_of(self, name: str) -> torch.dtype | None: ...

    def read(self, name: str, shape: tuple[int, ...], dtypes: Sequence[torch.dtype] | None) -> Tensor: ...


def read_groups(tensors: Tensors, name: str, scheme: Scheme, inputs: int) -> Tensor | None:
    """Each input's group, if the checkpoint lists them."""
    name += ".g_idx" if scheme.container.startswith("gptq") else ".weight_g_idx"
    if not scheme.act_order and not tensors.has(name):
        return None
    groups, count = tensors.read(name, (inputs,), (torch.int32, torch.int64)).long(), scheme.scales_shape(1, inputs)[1]
    if not scheme.act_order and (groups == -1).all():  # as compressed-tensors starts it
        return None
    if groups.min() < 0 or groups.max() >= count:
        raise DisaggError(f"{tensors.source} has groups in {name} outside the {count} that its config calls for")
    return groups


def read_codes(tensors: Tensors, name: str, scheme: Scheme, outputs: Dimension, inputs: Dimension) -> Codes:
    codes = _READERS[scheme.container](tensors, name, scheme, outputs, inputs)
    _require_finite(tensors, name, codes.scales)
    return codes


def read_fused(
    tensors: Tensors, name: str, scheme: Scheme, count: int, outputs: Dimension, inputs: Dimension
) -> Callable[[int], Codes]:
    """Experts in one tensor, which only FP8 has a form for."""
    if scheme.container != "fp8":
        raise DisaggError(f"{tensors.source} has {name} fused and in 4 bits: use a checkpoint with tensors an expert")
    shape = whole_size(outputs), whole_size(inputs)
    values = tensors.read(name, (count, *shape), (FP8,))
    scales = tensors.read(f"{name}_scale_inv", (count, *scheme.scales_shape(*shape)), (*FLOATS, torch.float8_e8m0fnu))
    _require_finite(tensors, name, scales)
    return lambda index: Codes(own_part(values[index], outputs, inputs), by_row(scales[index], scheme, outputs), None)


def by_row(scales: Tensor, scheme: Scheme, outputs: Dimension) -> Tensor:
    """A row for each of this rank's outputs, so that blocks may be partial, merged, or cut between ranks."""
    total = whole_size(outputs)
    return scales.float()[own_part(torch.arange(total, device=scales.device), outputs) // (scheme.rows or total)]


def _fp8(tensors: Tensors, name: str, scheme: Scheme, outputs: Dimension, inputs: Dimension) -> Codes:
    shape = whole_size(outputs), whole_size(inputs)
    values, scales_shape = tensors.read(f"{name}.weight", shape, (FP8,)), scheme.scales_shape(*shape)
    # In spite of its name, the inverse is what the codes are multiplied by.
    scales_name = f"{name}.weight_scale" if tensors.has(f"{name}.weight_scale") else f"{name}.weight_scale_inv"
    scales = tensors.read(scales_name, scales_shape, (*FLOATS, torch.float8_e8m0fnu))
    _drop_zeros(tensors, f"{name}.weight_zero_point", scales_shape)
    return Codes(own_part(values, outputs, inputs), by_row(scales, scheme, outputs), None)


def _awq_or_gptq(tensors: Tensors, name: str, scheme: Scheme, outputs: Dimension, inputs: Dimension) -> Codes:
    """Both are saved `[in, out]`. AWQ packs a word with neighbouring outputs, and GPTQ with neighbouring inputs."""
    rows, columns, awq = whole_size(outputs), whole_size(inputs), scheme.container == "awq"
    groups, places = scheme.scales_shape(rows, columns)[1], _AWQ_PLACES if awq else range(8)
    words = tensors.read(f"{name}.qweight", (columns, _words(rows)) if awq else (_words(columns), rows), _WORDS)
    scales = by_row(tensors.read(f"{name}.scales", (groups, rows), FLOATS).T, scheme, outputs)
    if scheme.symmetric and not tensors.has(f"{name}.qzeros"):
        zeros = torch.full_like(scales, MIDDLE_CODE)
    else:
        zeros = _unpack(tensors.read(f"{name}.qzeros", (groups, _words(rows)), _WORDS).T, 0, (outputs, groups), places)
        if scheme.container == "gptq":  # its first format saves one less, in four bits
            zeros = (zeros + 1) & 15
        if scheme.symmetric and not awq and (zeros != MIDDLE_CODE).any():
            raise DisaggError(
                f"{tensors.source} has zeros in {name}.qzeros that symmetric {scheme.container} does not have: "
                "correct sym or checkpoint_format in its quantization_config"
            )
    _drop_zeros(tensors, f"{name}.bias", (rows,))  # AutoGPTQ gave every layer one. A real one has been read by now.
    return Codes(_unpack(words.T, 0 if awq else 1, (outputs, inputs), places), scales, zeros)


def _compressed(tensors: Tensors, name: str, scheme: Scheme, outputs: Dimension, inputs: Dimension) -> Codes:
    """Codes and zeros are each either eight to a word, or signed and a byte each."""
    rows, columns = whole_size(outputs), whole_size(inputs)
    shape, zeros_name = scheme.scales_shape(rows, columns), f"{name}.weight_zero_point"
    if tensors.has(f"{name}.weight_packed"):
        values = _unpack(tensors.read(f"{name}.weight_packed", (rows, _words(columns)), _WORDS), 1, (outputs, inputs))
    else:
        signed = tensors.read(f"{name}.weight", (rows, columns), (torch.int8,))
        if signed.min() < -MIDDLE_CODE or signed.max() >= MIDDLE_CODE:
            raise DisaggError(
                f"{tensors.source} has codes in {name}.weight beyond the 4 bits that its config calls for"
            )
        values = (own_part(signed, outputs, inputs) + MIDDLE_CODE).view(torch.uint8)
    scales = by_row(tensors.read(f"{name}.weight_scale", shape, FLOATS), scheme, outputs)
    if tensors.dtype_of(zeros_name) == torch.int32:
        zeros = _unpack(tensors.read(zeros_name, (_words(rows), shape[1]), _WORDS), 0, (outputs, shape[1]))
    elif tensors.has(zeros_name) or not scheme.symmetric:
        zeros = by_row(tensors.read(zeros_name, shape, (torch.int8,)), scheme, outputs) + MIDDLE_CODE
    else:
        zeros = torch.full_like(scales, MIDDLE_CODE)
    return Codes(values, scales, zeros)


def _require_finite(tensors: Tensors, name: str, scales: Tensor) -> None:
    if not scales.float().isfinite().all():
        raise DisaggError(f"{tensors.source} has scales in {name} that are not finite: quantise the model again")


def _drop_zeros(tensors: Tensors, name: str, shape: tuple[int, ...]) -> None:
    if tensors.has(name) and tensors.read(name, shape, None).float().any():
        raise DisaggError(f"{tensors.source} has values in {name}, which its config does not call for")


def _words(codes: int) -> int:
    return -(-codes // 8)


def _unpack(words: Tensor, axis: int, shape: tuple[Dimension, Dimension], places: Sequence[int] = range(8)) -> Tensor:
    """This rank's part of a matrix that has eight codes to a word along `axis`."""
    words, parts = own_part(words.T, shape[0]).T if axis else own_part(words, shape[1]), []
    for own in own_ranges(shape[axis]):
        covering = words.narrow(axis, own.start // 8, _words(own.stop) - own.start // 8).contiguous()
        codes = torch.stack([(covering >> 4 * place).to(torch.uint8) for place in places], axis + 1)
        parts.append(codes.flatten(axis, axis + 1).narrow(axis, own.start % 8, len(own)))
    return torch.cat(parts, axis).bitwise_and_(15)


_READERS = {
    "fp8": _fp8,
    "awq": _awq_or_gptq,
    "gptq": _awq_or_gptq,
    "gptq_v2": _awq_or_gptq,
    "compressed-tensors": _compressed,
}
