"""Loading a model, measuring what it needs, and giving the rest to the pool."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from disagg.engine.engine import Engine
from disagg.engine.meters import CpuMeter, GpuMeter, Meter, measuring_alone
from disagg.engine.rehearsal import rehearse
from disagg.engine.runner import Limits, Runner
from disagg.engine.scheduler import Scheduler
from disagg.engine.sizing import Footprint, count_blocks, fit_length, in_units
from disagg.kernels.interface import kernels_for
from disagg.models.config import ModelConfig, ModelFiles
from disagg.models.families import FAMILIES
from disagg.models.layers import Builder
from disagg.models.weights import CheckpointWeights, DummyWeights, Weights
from disagg.protocol.card import ModelCard
from disagg.protocol.errors import DisaggError
from disagg.protocol.identity import Identity
from disagg.protocol.layout import KVLayout
from disagg.protocol.settings import EngineSettings

logger = logging.getLogger(__name__)


def start_engine(
    model: str,
    settings: EngineSettings,
    *,
    sharers: int = 1,
    staging_bytes: Callable[[KVLayout], int] = lambda layout: 0,
) -> Engine:
    """`sharers` workers split the device. `staging_bytes` is what the caller will allocate on it afterwards."""
    device = pick_device(settings.device)
    files = ModelFiles(model, settings.revision)
    config = ModelConfig(files, list(FAMILIES))
    limits = _limits(settings, config, device)
    dtype = _dtype(settings.dtype, config, device)
    dummy = settings.load_format == "dummy"
    weights = DummyWeights(dtype, device) if dummy else CheckpointWeights(files, dtype, device)
    with measuring_alone(device):
        on_gpu = device.type == "cuda"
        meter = GpuMeter(device, settings.gpu_memory_utilization / sharers) if on_gpu else CpuMeter(sharers)
        weights.allow((meter.available if on_gpu else meter.budget) - meter.used())
        try:
            runner, digest, footprint = _measure(config, weights, settings.block_size, limits, meter)
            layout = runner.storage.layout
            footprint = replace(footprint, buffers=footprint.buffers + staging_bytes(layout))
            num_blocks = count_blocks(
                settings,
                layout,
                footprint,
                budget=meter.budget,
                available=meter.available,
                limit=meter.default_pool_limit,
            )
            max_len = fit_length(settings.max_model_len, limits.max_len, num_blocks * layout.block_size)
            runner.drop_graphs()
            meter.used()  # which also hands their memory back
            runner.allocate(num_blocks)
            runner.capture(rehearse=False)
            meter.set_aside(footprint.transient + staging_bytes(layout))
        except torch.OutOfMemoryError:
            raise DisaggError(
                f"too little memory: {model} and its largest step do not fit in the {in_units(meter.available)} that "
                f"{device} has free: lower --max-num-batched-tokens, or run fewer workers on the device"
            ) from None
    logger.info("memory on %s, in %s:\n%s", device, layout.dtype, footprint.table(layout, num_blocks, max_len))
    identity = Identity(model=config.digest, weights=digest, layouts=(layout,))
    scheduler = Scheduler(
        num_blocks=num_blocks,
        block_size=layout.block_size,
        max_num_seqs=limits.max_seqs,
        token_budget=limits.max_tokens,
        fingerprint=identity.fingerprint,
        prefix_caching=settings.enable_prefix_caching,
    )
    card = ModelCard(
        source=model,
        revision=settings.revision,
        vocab_size=limits.vocab_size,
        max_model_len=max_len,
        eos_token_ids=config.eos_token_ids,
        sampling_defaults=config.sampling_defaults,
    )
    return Engine(scheduler, runner, identity, card, footprint)


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        raise DisaggError(f"--device {name} was asked for, but torch {torch.__version__} sees {count} GPUs")
    return torch.device("cuda", index)


def _measure(
    config: ModelConfig, weights: Weights, block_size: int, limits: Limits, meter: Meter
) -> tuple[Runner, str, Footprint]:
    kernels = kernels_for(weights.device)
    at_start = meter.used()
    model = FAMILIES[config.family](config.values, Builder(weights, kernels, block_size, limits.max_len))
    digest = weights.finish()
    gc.collect()
    loaded = meter.used()
    runner = Runner(model, kernels, limits, weights.device)
    built = meter.used()
    transient = meter.transient(lambda: rehearse(runner))
    rehearsed = meter.used()
    runner.capture(rehearse=True)
    footprint = Footprint(
        runtime=at_start + meter.headroom,
        weights=max(loaded - at_start, 0),
        buffers=max(built - loaded, 0),
        step=max(rehearsed - built, 0) + transient,
        graphs=max(meter.used() - rehearsed, 0),
        transient=transient,
    )
    return runner, digest, footprint


def _limits(settings: EngineSettings, config: ModelConfig, device: torch.device) -> Limits:
    on_gpu = device.type == "cuda"
    max_len = config.context_limit if settings.max_model_len in (None, -1) else settings.max_model_len
    assert max_len is not None
    if max_len > config.context_limit:
        raise DisaggError(
            f"--max-model-len {max_len} is more than the {config.context_limit} positions that the model has: "
            f"pass at most {config.context_limit}, or -1"
        )
    max_tokens = settings.max_num_batched_tokens or max(8192 if on_gpu else 512, settings.max_num_seqs or 0)
    max_seqs = min(settings.max_num_seqs or (256 if on_gpu else 64), max_tokens)
    return Limits(max_seqs, max_tokens, max_len, config.values.vocab_size)


def _dtype(name: str, config: ModelConfig, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if config.values.dtype in (torch.float16, "float16") else torch.bfloat16
