"""Checks at load that a module of transformers' gives the right results when requests share its steps."""

from copy import copy
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from disagg.engine.forward import Batch, Forward, Limits, ModelPass, SharedInputs, cache_layout
from disagg.kernels import reference
from disagg.kvcache.sequence import TableUpdate
from disagg.kvcache.storage import KVStorage
from disagg.models.interface import Model
from disagg.models.layers.builder import Builder
from disagg.models.transformers.model import TransformersModel
from disagg.models.transformers.trace import refuse, refusing_on_error

_CHUNKS = (13, 8, 1, 1, 1)  # a prefill in two steps, and then decodes
_LENGTH, _BLOCK_SIZE = sum(_CHUNKS), 32
# On the norm of the difference between two rows of logits, relative to the norm of one.
_IN_FLOAT32, _IN_16_BITS, _WITH_QUANTIZED_WEIGHTS = 0.001, 0.05, 0.2
# A deep model may amplify rounding beyond those. It is then allowed a multiple of what rounding alone does to it.
_TIMES_ROUNDING, _AT_MOST = 2, 0.2


@torch.inference_mode()
def check_model(model: Model, build: Builder) -> None:
    assert isinstance(model, TransformersModel)
    weights, generator = build.weights, torch.Generator().manual_seed(0)  # every rank draws the same tokens
    tokens, *neighbours = torch.randint(model.config.vocab_size, (3, _LENGTH), generator=generator).tolist()
    tolerance = _IN_FLOAT32 if weights.dtype == torch.float32 else _IN_16_BITS
    with refusing_on_error(model.config):
        expected = model.reference_logits(on_device := torch.tensor(tokens, device=weights.device))
        rounding = _errors(model.reference_logits(on_device, _rounded_otherwise), expected).median().item()
        ours, beside_another = (_logits_beside(neighbour, tokens, model, weights.device) for neighbour in neighbours)
    if (error := _errors(beside_another, ours).max()) > tolerance / 10:
        refuse(
            model.config, f"it mixes tokens outside attention, so one request changed another's logits by {error:.1%}"
        )
    tolerance = _WITH_QUANTIZED_WEIGHTS if weights.quantization else tolerance
    tolerance = max(tolerance, min(_TIMES_ROUNDING * rounding, _AT_MOST))
    # Rounding now and then sends a token to other experts, so each step is judged by its median, and decodes as one.
    errors = _errors(ours, expected)
    if not (error := max(part.median() for part in errors.tensor_split((_CHUNKS[0], sum(_CHUNKS[:2]))))) <= tolerance:
        refuse(
            model.config,
            f"in chunks, its logits differ from transformers' by {error:.1%}, over the {tolerance:.1%} allowed",
        )


def _rounded_otherwise(x: Tensor) -> Tensor:
    """Change the last bit of one channel in eight. That is enough for every later rounding to fall differently."""
    x = x.clone()
    x[..., ::8] *= 1 + torch.finfo(x.dtype).eps
    return x


def _errors(logits: Tensor, expected: Tensor) -> Tensor:
    return (logits.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)


def _logits_beside(neighbour: list[int], tokens: list[int], model: TransformersModel, device: torch.device) -> Tensor:
    """Run two requests in the same steps. The KV is plain, since the error of quantising it is not the module's."""
    model = copy(model)
    layout = msgspec.structs.replace(model.attention.layout, format="plain", block_size=_BLOCK_SIZE)
    model.kernels, model.attention = reference, replace(model.attention, layout=layout)
    cache, limits = cache_layout(model), Limits(2 * _LENGTH, 2 * _LENGTH, _BLOCK_SIZE, model.config.vocab_size)
    storages = [KVStorage(each, 2 * len(cache.groups), device) for each in cache.storages]
    forward = Forward(ModelPass(model, reference, limits), SharedInputs(cache, limits, device), storages, model.ranks)
    tables = [(index, TableUpdate(group.id, 0, (2 * group.id + index,))) for group in cache.groups for index in (0, 1)]
    start, logits = 0, []
    for count in _CHUNKS:
        spans, end = [(0, start, count), (1, start, count)], start + count
        batch = Batch(spans, neighbour[start:end] + tokens[start:end], sampled=list(range(count, 2 * count)))
        batch.new_blocks, start = tables, end
        logits.append(forward.run(batch))
    return torch.cat(logits)  # type: ignore[arg-type]
