"""A worker's real layers, built from configs alone out of tensors that have no memory.

That gives their exact size and KV layout, and raises whatever their constructors refuse, with no weight fetched.
"""

from typing import NamedTuple

import torch

from disagg.config.kv_formats import Format
from disagg.config.parallelism import Parallelism
from disagg.config.settings import EngineSettings
from disagg.config.speculative import SpeculativeConfig
from disagg.engine.forward import Limits, cache_layout
from disagg.engine.speculation.methods import METHODS
from disagg.engine.speculation.proposer import Target
from disagg.engine.startup.context_check import check_context_parallelism
from disagg.kernels.selection import kernels_for
from disagg.kvcache.layout import CacheLayout
from disagg.models.families import build_model
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import ModelConfig
from disagg.models.loader.weights import ShapeWeights, Weights, check_activations


class Outline(NamedTuple):
    """The cache and the weights of one of a worker's ranks, with any drafter."""

    cache: CacheLayout
    weights_bytes: int
    host_bytes: int  # of further weights, which a GPU leaves on the host


def outline(
    config: ModelConfig,
    dtype: torch.dtype,
    shape: Parallelism,
    storage: tuple[Format, int],
    limits: Limits,
    drafting: SpeculativeConfig | None,
    quantised: bool = True,
    rank: int = 0,
) -> Outline:
    """With `quantised` off every matrix is taken to be plain, which is far quicker for thousands of experts.

    An indexer's keys then have the format that they would in a 16-bit checkpoint.
    """
    opened: list[Weights] = []

    def open_shapes(of: ModelConfig) -> Weights:
        opened.append(shapes := ShapeWeights(dtype, shape, rank))
        shapes.quantization = of.quantization if quantised else None
        return shapes

    build = Builder(open_shapes(config), kernels_for(opened[0].device), *storage, 1)
    model = build_model(config, build)
    passes = (
        METHODS[drafting.method](Target(model, config, build, limits, drafting, open_shapes)).passes if drafting else ()
    )
    if shape.context_ranks > 1:
        check_context_parallelism(config, [model, *(each.model for each in passes)])
    return Outline(
        cache_layout(model, passes), sum(each.taken_bytes for each in opened), sum(each.host_bytes for each in opened)
    )


def check_before_fetching(
    config: ModelConfig, settings: EngineSettings, limits: Limits, dtype: torch.dtype, device: torch.device
) -> None:
    """Raise now whatever the configs of the model and its drafter rule out, since a download may take hours."""
    # Each format was accepted as its config was read. Which layers are in it is for the tensors to say.
    shape, storage = settings.parallelism, settings.kv_storage
    cache = outline(config, dtype, shape, storage, limits, settings.speculation, quantised=False).cache
    for layout in cache.storages:
        kernels_for(device, layout.format)  # which refuses a KV format that this device cannot serve
    if config.quantization:
        check_activations(settings.quantize_activations, device)
