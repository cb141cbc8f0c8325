"""Loading a model, measuring what it needs, and giving the rest to the pool. Every rank does the same."""

import gc
import logging
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from disagg.config.errors import DisaggError
from disagg.config.settings import EngineSettings
from disagg.distributed.collectives import TensorParallelGroup
from disagg.engine.engine import Engine
from disagg.engine.forward import Limits, Stage
from disagg.engine.ranks.followers import Followers
from disagg.engine.runner import Runner
from disagg.engine.scheduler import Scheduler
from disagg.engine.speculation.draft_length import Governor
from disagg.engine.speculation.methods import METHODS
from disagg.engine.speculation.proposer import Target
from disagg.engine.startup.gpus import count_gpus, named_gpus
from disagg.engine.startup.meters import CpuMeter, GpuMeter, Meter, measuring_alone
from disagg.engine.startup.outline import check_before_fetching
from disagg.engine.startup.sizing import (
    NO_HOST_USE,
    Footprint,
    HostUse,
    count_blocks,
    count_host_blocks,
    count_slots,
    fit_length,
    in_units,
)
from disagg.engine.startup.warm_up import rehearse
from disagg.kernels.interface import kernel_set, kernels_for
from disagg.kvcache.storage import SPARE_BLOCKS
from disagg.models.families import FAMILIES
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import ModelConfig, ModelFiles
from disagg.models.loader.source import open_weights
from disagg.models.loader.weights import Weights
from disagg.protocol.card import ModelCard
from disagg.protocol.identity import Identity

logger = logging.getLogger(__name__)


def start_engine(
    model: str,
    settings: EngineSettings,
    *,
    sharers: int = 1,
    host: HostUse = NO_HOST_USE,
    follower_module: str = "disagg.engine.ranks.follower",
) -> Engine:
    """`sharers` ranks, of all workers, split this one's device."""
    if (ranks := settings.tensor_parallel_size) == 1:
        return start_rank(model, settings, sharers, host)
    followers = Followers(follower_module, ranks, model, settings.model_dump_json(), sharers)
    try:
        engine = start_rank(model, settings, sharers, host, 0, followers.rendezvous, followers)
    except RuntimeError:
        with suppress(TimeoutError):  # a collective fails when another rank has, and that rank knows why
            followers.lost.result(timeout=1.0)
        raise
    engine.followers, engine.runner.tell_ranks = followers, followers.run
    return engine


def start_rank(
    model: str,
    settings: EngineSettings,
    sharers: int,
    host: HostUse,
    rank: int = 0,
    rendezvous: str | None = None,
    followers: Followers | None = None,
) -> Engine:
    devices = pick_devices(settings.device, settings.tensor_parallel_size)
    device, files = devices[rank], ModelFiles(model, settings.revision)
    config = ModelConfig(files, list(FAMILIES))
    limits, dtype = pick_limits(settings, config, device), pick_dtype(settings.dtype, config, device)
    check_before_fetching(config, settings, limits, dtype, device)
    weights, on_gpu = open_weights(config, settings, dtype, device), device.type == "cuda"
    sharers = max(sharers, devices.count(device))
    if rank == 0:
        _log_kernels(device)
    with measuring_alone(devices if rank == 0 else []):
        join = partial(TensorParallelGroup.join, rendezvous, rank, devices) if rendezvous else TensorParallelGroup
        group = cast(TensorParallelGroup, followers.unless_lost(join)) if followers else join()
        meter: Meter
        if on_gpu:
            meter = GpuMeter(device, settings.gpu_memory_utilization / sharers, len(devices))
        else:
            meter = CpuMeter(sharers)
        weights.prepare(group, _room(meter, device))
        try:
            runner, identity, footprint, rehearsal_s = _measure(config, weights, settings, limits, meter)
            layout = runner.cache
            staging = 0 if on_gpu else host.staging_bytes * len(layout.groups)
            spare = SPARE_BLOCKS * (layout.block_bytes + layout.slot_bytes)
            footprint = replace(footprint, buffers=footprint.buffers + staging + spare)
            num_slots = min(
                group.all_gather_int(count_slots(settings, layout, limits.max_seqs, footprint, meter), device)
            )
            footprint = replace(footprint, states=num_slots * layout.slot_bytes)
            num_blocks = min(group.all_gather_int(count_blocks(settings, layout, footprint, meter), device))
            max_len = fit_length(settings.max_model_len, limits.max_len, layout.paging.capacity(num_blocks))
            asked = host.tier_bytes if settings.enable_prefix_caching else 0
            host_blocks = count_host_blocks(asked, layout, num_blocks, device, sharers)
            runner.drop_graphs()
            meter.used()  # which also hands their memory back
            runner.allocate(num_blocks, num_slots)
            runner.capture(rehearse=False)
            meter.set_aside(footprint.transient)
        except torch.OutOfMemoryError:
            raise DisaggError(
                f"too little memory: {model} and its largest step do not fit in the {in_units(meter.available)} that "
                f"{device} has free: lower --max-num-batched-tokens, or run fewer workers on the device"
            ) from None
    place = f"{device}, for each of {len(devices)} ranks" if rendezvous else device
    packed = [f"{'draft ' * (g.owner == 'drafter')}KV in {g.format}" for g in layout.groups if g.format != "plain"]
    kind = layout.groups[0].dtype + (f", with {' and '.join(packed)}" if packed else "")
    logger.info("memory on %s, in %s:\n%s", place, kind, footprint.table(layout, num_blocks, max_len, host_blocks))
    drafting = settings.speculation
    scheduler = Scheduler(
        num_blocks=num_blocks,
        paging=layout.paging,
        max_num_seqs=limits.max_seqs,
        token_budget=limits.max_tokens,
        fingerprint=identity.fingerprint,
        prefix_caching=settings.enable_prefix_caching,
        governor=Governor(limits.longest_run - 1, limits.max_rows, drafting.adaptive) if drafting else None,
        num_slots=num_slots,
    )
    card = ModelCard(
        source=model,
        revision=settings.revision,
        vocab_size=limits.vocab_size,
        max_model_len=max_len,
        eos_token_ids=config.eos_token_ids,
        sampling_defaults=config.sampling_defaults,
    )
    return Engine(scheduler, runner, identity, card, rehearsal_s, host_blocks)


def pick_devices(name: str, ranks: int) -> list[torch.device]:
    """One for each rank."""
    count = count_gpus(name)
    if name == "cpu" or (name == "auto" and not count):
        return [torch.device("cpu")] * ranks
    indices = named_gpus(name, ranks)
    if max(indices) >= count:
        asked = f"--device {name}" + (f" with --tensor-parallel-size {ranks}" if ranks > 1 else "")
        raise DisaggError(
            f"{asked} needs {max(indices) + 1} GPU(s), but torch {torch.__version__} sees {count}: "
            "change --device or --tensor-parallel-size, or install a CUDA torch"
        )
    oldest = min(int(arch.partition("_")[2].rstrip("af")) for arch in torch.cuda.get_arch_list())
    for index in indices:
        if (capability := torch.cuda.get_device_capability(index)) < divmod(oldest, 10):
            raise DisaggError(
                f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)}, of compute "
                f"capability {capability[0]}.{capability[1]}: use a newer GPU, or pass --device cpu"
            )
    return [torch.device("cuda", index) for index in indices]


def _log_kernels(device: torch.device) -> None:
    name, warning = kernel_set(device)
    logger.info("%s runs %s", device, name)
    if warning:
        logger.warning("%s", warning)


def _measure(
    config: ModelConfig, weights: Weights, settings: EngineSettings, limits: Limits, meter: Meter
) -> tuple[Runner, Identity, Footprint, float]:
    def open_more(drafter: ModelConfig) -> Weights:
        more = open_weights(drafter, settings, weights.dtype, weights.device)
        more.prepare(weights.tp_group, _room(meter, weights.device))
        return more

    kernels, proposer = kernels_for(weights.device, settings.kv_storage[0]), None
    at_start, build = meter.used(), Builder(weights, kernels, *settings.kv_storage, limits.max_len)
    model = FAMILIES[config.family](config.values, build)
    digest = weights.finish()
    if drafting := settings.speculation:
        proposer = METHODS[drafting.method](Target(model, config, build, limits, drafting, open_more))
    gc.collect()
    loaded = meter.used()
    runner = Runner(Stage(model, kernels, limits, limits.longest_run), proposer, weights.tp_group, weights.device)
    drafter = proposer.digest if proposer else ""
    identity = Identity(model=config.digest, weights=digest, layouts=runner.cache.groups, drafter=drafter)
    built, began = meter.used(), time.monotonic()
    transient = meter.transient(lambda: rehearse(runner))
    rehearsal_s, rehearsed = time.monotonic() - began, meter.used()
    runner.capture(rehearse=True)
    footprint = Footprint(
        runtime=at_start + meter.headroom,
        weights=max(loaded - at_start, 0),
        buffers=max(built - loaded, 0),
        step=max(rehearsed - built, 0) + transient,
        graphs=max(meter.used() - rehearsed, 0),
        transient=transient,
    )
    return runner, identity, footprint, rehearsal_s


def _room(meter: Meter, device: torch.device) -> int:
    """For more weights."""
    return (meter.available if device.type == "cuda" else meter.budget) - meter.used()


def pick_limits(settings: EngineSettings, config: ModelConfig, device: torch.device) -> Limits:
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
    drafts = settings.speculation.num_speculative_tokens if settings.speculation else 0
    return Limits(max_seqs, max_tokens, max_len, config.values.vocab_size, 1 + drafts)


def pick_dtype(name: str, config: ModelConfig, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if config.values.dtype in (torch.float16, "float16") else torch.bfloat16
