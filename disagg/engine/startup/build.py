"""Loading a model, measuring what it needs, and giving the rest to the pool. Every rank does the same."""

import gc
import logging
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from disagg.config.errors import DisaggError
from disagg.config.settings import EngineSettings
from disagg.distributed.collectives import TensorParallelGroup
from disagg.distributed.joining import Rendezvous, join
from disagg.engine.engine import Engine
from disagg.engine.executor import Executor
from disagg.engine.forward import Limits, ModelPass, cache_layout
from disagg.engine.grammars import GrammarMasks
from disagg.engine.launch import Extension
from disagg.engine.prompt_logprobs import PromptLogprobs
from disagg.engine.ranks.followers import Followers
from disagg.engine.ranks.machines import OtherMachines
from disagg.engine.runner import Runner
from disagg.engine.scheduler import Scheduler
from disagg.engine.speculation.draft_length import DraftLengthController
from disagg.engine.speculation.extension import Speculation
from disagg.engine.speculation.methods import METHODS
from disagg.engine.speculation.proposer import Target
from disagg.engine.startup.calibration import calibrate
from disagg.engine.startup.gpus import count_gpus, named_gpus
from disagg.engine.startup.meters import CpuMeter, GpuMeter, Meter, host_room, measuring_alone
from disagg.engine.startup.outline import check_before_fetching
from disagg.engine.startup.sizing import (
    NO_HOST_USE,
    Footprint,
    HostUse,
    count_blocks,
    count_host_blocks,
    count_states,
    fit_length,
    in_units,
)
from disagg.engine.startup.warm_up import warm_up
from disagg.engine.timing import Timing, fit
from disagg.kernels.context_parallel import over_context_ranks
from disagg.kernels.selection import kernel_set, kernels_for
from disagg.kvcache.manager import KVCacheManager
from disagg.kvcache.storage import SPARE_BLOCKS
from disagg.models.families import build_model, read_config
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import ModelConfig
from disagg.models.loader.generation import read_sampling_defaults
from disagg.models.loader.source import open_weights
from disagg.models.loader.weights import Weights
from disagg.protocol.card import ModelCard
from disagg.protocol.identity import Identity

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """A model that is ready for steps, and what a scheduler for it is made from."""

    executor: Executor
    cache: KVCacheManager
    draft_length: DraftLengthController | None
    host_blocks: int  # that a worker may keep in the host tier

    @property
    def max_num_seqs(self) -> int:
        return self.cache.most_sequences(self.executor.runner.limits.max_seqs)

    def calibrate(self, thorough: bool = False) -> list[Timing]:
        timings = calibrate(self.executor, self.max_num_seqs, thorough)
        if self.draft_length:
            self.draft_length.start(fit(timings))
        return timings

    def scheduler(self, **seams: Any) -> Scheduler:
        budget = self.executor.runner.limits.max_tokens
        return Scheduler(
            self.cache, max_num_seqs=self.max_num_seqs, token_budget=budget, draft_length=self.draft_length, **seams
        )


def start_engine(model: str, settings: EngineSettings, **seams: Any) -> Engine:
    """An engine for offline use, which is timed only if it has drafts to choose the length of."""
    loaded = load_model(model, settings)
    if loaded.draft_length and loaded.draft_length.adaptive:
        loaded.calibrate()
    return Engine(loaded.executor, partial(loaded.scheduler, **seams))


def load_model(
    model: str,
    settings: EngineSettings,
    *,
    sharers: int = 1,
    host: HostUse = NO_HOST_USE,
    follower_module: str = "disagg.engine.ranks.follower",
    machines: OtherMachines | None = None,
) -> Loaded:
    """Start every rank. `sharers` is the number of ranks, of all workers, that share this one's device."""
    if settings.parallelism.ranks == 1:
        return start_rank(model, settings, sharers, host)
    followers = Followers(follower_module, model, settings, sharers, machines)
    try:
        loaded = start_rank(model, settings, sharers, host, 0, followers.rendezvous, followers)
    except RuntimeError:
        with suppress(TimeoutError):  # a collective fails when another rank has, and that rank knows why
            followers.lost.result(timeout=1.0)
        raise
    loaded.executor.followers, loaded.executor.runner.tell_ranks = followers, followers.run
    return loaded


def load_share(model: str, settings: EngineSettings) -> Loaded:
    """Start a worker's first rank alone, to time its share of a step without the collectives. Its tokens are wrong."""
    return start_rank(model, settings, 1, NO_HOST_USE)


def start_rank(
    model: str,
    settings: EngineSettings,
    sharers: int,
    host: HostUse,
    rank: int = 0,
    rendezvous: Rendezvous | None = None,
    followers: Followers | None = None,
) -> Loaded:
    shape = settings.parallelism
    devices = pick_devices(settings.device, shape.ranks // rendezvous.machines if rendezvous else 1)  # this machine's
    device, config = devices[rank % len(devices)], read_config(model, settings)
    limits, dtype = pick_limits(settings, config, device), pick_dtype(settings.dtype, config, device)
    sampling_defaults, max_new_tokens = read_sampling_defaults(config.files, settings)
    check_before_fetching(config, settings, limits, dtype, device)
    weights, on_gpu = open_weights(config, settings, dtype, device), device.type == "cuda"
    sharers = max(sharers, devices.count(device))
    if rank == 0:
        _log_kernels(device)
        source = "transformers' module, over our paged attention" if config.uses_transformers else "disagg's own module"
        logger.info("the family %s is served by %s", config.family, source)
    with measuring_alone(devices if rank == 0 else []):
        group = TensorParallelGroup(0, shape)
        if rendezvous:
            joining = partial(join, rendezvous, rank, shape, devices)
            group = cast(TensorParallelGroup, followers.unless_lost(joining)) if followers else joining()
        if len(set(group.all_gather_int(zlib.crc32(config.digest.encode()), device))) > 1:
            raise DisaggError(f"the config of {model} differs between the machines: give them all the same checkpoint")
        meter: Meter
        if on_gpu:
            meter = GpuMeter(device, settings.gpu_memory_utilization / sharers, shape.ranks if rendezvous else 1)
        else:
            meter = CpuMeter(sharers)
        weights.prepare(group, _room(meter, device))
        try:
            runner, identity, footprint, warm_up_s = _measure(config, weights, settings, limits, meter)
            layout = runner.layout
            staging = 0 if on_gpu else host.staging_bytes * len(layout.storages)
            spare = SPARE_BLOCKS * (layout.pool_block_bytes + layout.state_bytes)
            footprint = replace(footprint, buffers=footprint.buffers + staging + spare)
            num_states = min(
                group.all_gather_int(count_states(settings, layout, limits.max_seqs, footprint, meter), device)
            )
            footprint = replace(footprint, states=num_states * layout.state_bytes)
            num_blocks = min(group.all_gather_int(count_blocks(settings, layout, footprint, meter), device))
            max_len = fit_length(settings.max_model_len, limits.max_len, layout.longest_sequence(num_blocks))
            asked = host.tier_bytes if settings.enable_prefix_caching else 0
            free = min(group.all_gather_int(host_room(), device))  # on the fullest machine
            host_blocks = count_host_blocks(asked, free, layout, num_blocks, device, sharers)
            runner.drop_graphs()
            gc.collect()  # a graph with host work between its pieces is part of a cycle
            meter.used()  # which also hands their memory back
            runner.allocate(layout.storage_sizes(num_blocks, num_states))
            runner.capture(warm_up=False)
            meter.set_aside(footprint.transient)
        except torch.OutOfMemoryError:
            raise DisaggError(
                f"too little memory: {model} and its largest step do not fit in the {in_units(meter.available)} that "
                f"{device} has free: lower --max-num-batched-tokens, or run fewer workers on the device"
            ) from None
    group.all_ranks_sample = False
    place = f"{device}, for each of {shape.ranks} ranks" if shape.ranks > 1 else device
    names = {"target": "KV", "drafter": "draft KV"}
    formats = [
        f"{names[own.owner]} in {own.format}"
        for own in layout.storages
        if own.format != "plain" and own.kind != "index"
    ]
    kind = layout.storages[0].dtype + (f", with {' and '.join(formats)}" if formats else "")
    logger.info("memory on %s, in %s:\n%s", place, kind, footprint.table(layout, num_blocks, max_len, host_blocks))
    card = ModelCard(
        source=model,
        revision=settings.revision,
        vocab_size=limits.vocab_size,
        max_model_len=max_len,
        eos_token_ids=config.eos_token_ids,
        sampling_defaults=sampling_defaults,
        max_new_tokens=max_new_tokens,
    )
    cache = KVCacheManager(layout, num_blocks, num_states, identity.fingerprint, settings.enable_prefix_caching)
    draft_length = None
    if drafting := settings.speculation:
        draft_length = DraftLengthController(drafting.num_speculative_tokens, limits.max_rows, drafting.adaptive)
    return Loaded(Executor(runner, identity, card, warm_up_s, overlap=on_gpu), cache, draft_length, host_blocks)


def pick_devices(name: str, ranks: int) -> list[torch.device]:
    """A device for each rank."""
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

    kernels = over_context_ranks(kernels_for(weights.device, settings.kv_storage[0]), weights.tp_group.context)
    proposer = None
    at_start, build = meter.used(), Builder(weights, kernels, *settings.kv_storage, limits.max_len)
    model = build_model(config, build)
    digest = weights.finish()
    if config.uses_transformers and weights.tp_group.has_all_ranks:  # one rank alone has wrong logits
        from disagg.engine.startup.model_check import check_model

        check_model(model, build)
    if drafting := settings.speculation:
        proposer = METHODS[drafting.method](Target(model, config, build, limits, drafting, open_more))
    gc.collect()
    loaded = meter.used()
    passes = [ModelPass(model, kernels, limits, limits.max_verify_tokens), *(proposer.passes if proposer else ())]
    extensions: list[Callable[[Runner], Extension]] = [GrammarMasks, lambda _: PromptLogprobs()]
    extensions += [partial(Speculation, proposer)] if proposer else []
    runner = Runner(passes, cache_layout(model, passes[1:]), weights.tp_group, weights.device, extensions)
    layouts = tuple(group.layout for group in runner.layout.groups)
    drafter = proposer.digest if proposer else ""
    identity = Identity(model=config.digest, weights=digest, layouts=layouts, drafter=drafter)
    built = meter.used()
    runner.capture(warm_up=True)
    captured, began = meter.used(), time.monotonic()
    transient = meter.transient(lambda: warm_up(runner))
    warm_up_s = time.monotonic() - began
    footprint = Footprint(
        runtime=at_start + meter.headroom,
        weights=max(loaded - at_start, 0),
        buffers=max(built - loaded, 0),
        step=max(meter.used() - captured, 0) + transient,
        graphs=max(captured - built, 0),
        transient=transient,
    )
    return runner, identity, footprint, warm_up_s


def _room(meter: Meter, device: torch.device) -> int:
    """The memory that is left for more weights."""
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
    return Limits(max_seqs, max_tokens, max_len, config.values.vocab_size, 1 + drafts, settings.enforce_eager)


def pick_dtype(name: str, config: ModelConfig, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if config.values.dtype in (torch.float16, "float16") else torch.bfloat16
