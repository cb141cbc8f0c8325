"""Whether a model fits, from its config alone.

Its real layers are built from tensors that have no memory, so the weights' size and the KV layout are exact, and what
a worker would refuse is refused here. The peak of a step, which a worker measures, is estimated.
"""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from disagg.bench.sim.collectives import nccl_bytes
from disagg.cli.doctor.cluster import Cluster, WorkerDevices
from disagg.cli.doctor.finding import Finding
from disagg.config.errors import DisaggError
from disagg.config.parallelism import Parallelism
from disagg.config.settings import EngineSettings
from disagg.engine.forward import Limits
from disagg.engine.startup.build import pick_dtype, pick_limits
from disagg.engine.startup.gpus import count_gpus
from disagg.engine.startup.meters import MIB, CpuMeter, GpuMeter, Meter
from disagg.engine.startup.outline import outline
from disagg.engine.startup.sizing import Footprint, count_blocks, count_states, fit_length, in_units
from disagg.kvcache.layout import CacheLayout
from disagg.kvcache.storage import SPARE_BLOCKS
from disagg.models.loader.config import ModelConfig
from disagg.protocol.layout import KVLayout
from disagg.transfer.tcp import STAGING_BYTES

_GRAPH_BYTES = 512 * MIB
_LOGIT_COPIES = 8  # float32 copies of the logits that the sampler holds at once

_outline = cache(outline)  # the search for remedies asks for the same outline many times


@dataclass(frozen=True)
class Need:
    """What one rank needs, and what it may have."""

    layout: CacheLayout
    limits: Limits
    footprint: Footprint
    meter: Meter

    @property
    def figures(self) -> dict[str, float]:
        token_bytes = self.layout.block_bytes // self.layout.storages[0].stripe_tokens
        return {"weights_bytes": self.footprint.weights, "kv_bytes_per_token": token_bytes}

    def fit(self, settings: EngineSettings) -> tuple[int, int]:
        """The pool's tokens and the longest context. Raises DisaggError where a worker would."""
        blocks = count_blocks(settings, self.layout, self.footprint, self.meter)
        longest = fit_length(settings.max_model_len, self.limits.max_len, self.layout.longest_sequence(blocks))
        return self.layout.capacity_tokens(blocks), longest


def check_fit(config: ModelConfig, cluster: Cluster) -> Iterator[Finding]:
    """Check the fit once for each distinct worker. Workers differ only in their shapes and their GPUs."""
    yield from {finding.found: finding for finding in (_check(config, cluster, s) for s in cluster.workers())}.values()


def whole_layout(config: ModelConfig, settings: EngineSettings, device: torch.device) -> KVLayout:
    limits, dtype = pick_limits(settings, config, device), pick_dtype(settings.dtype, config, device)
    return _outline(config, dtype, Parallelism(), settings.kv_storage, limits, None, quantised=False).cache.storages[0]


def _check(config: ModelConfig, cluster: Cluster, worker: WorkerDevices) -> Finding:
    try:
        need = _estimate(config, cluster.engine, worker)
    except DisaggError as error:
        return Finding.failure("model", error)
    layout, footprint, ranks = need.layout, need.footprint, worker.shape.ranks
    dtype, figures = layout.storages[0].dtype, need.figures
    who = f"each of a worker's {ranks} ranks" if ranks > 1 else "a worker"
    kind = "packed weights" if config.quantization else f"weights in {dtype}"
    found = (
        f"{who} has {in_units(min(need.meter.budget, need.meter.available))}: {in_units(footprint.weights)} for "
        f"{kind}, about {in_units(footprint.total - footprint.weights)} to run them"
    )
    try:
        tokens, longest = need.fit(cluster.engine)
    except DisaggError as error:
        if footprint.total + layout.block_bytes <= min(need.meter.budget, need.meter.available):
            return replace(Finding.failure("model", error), figures=figures)
        remedies = " or ".join(_remedies(config, cluster, dtype))
        advice = f"pass {remedies}" if remedies else "use a smaller model, or a machine with more memory"
        if not remedies and worker.devices[0].type == "cuda":
            advice += ". With --gpu-memory-bytes, doctor lists the shapes that fit on any number of machines"
        return Finding("model", "fail", f"{found}, and nothing is left for KV", advice, figures)
    found += f", and KV for {tokens:,} tokens, up to {longest:,} a request"
    return Finding("model", "ok", found, figures=figures | {"kv_capacity_tokens": tokens, "max_model_len": longest})


def _remedies(config: ModelConfig, cluster: Cluster, dtype: str) -> list[str]:
    """The changes of flags that were tried and make room. If none does alone, all of them together may."""

    def changed(base: Cluster, **engine: object) -> Cluster:
        return replace(base, engine=base.engine.model_copy(update=engine))

    def fits(other: Cluster) -> bool:
        with suppress(DisaggError):
            roomy = changed(other, max_model_len=other.engine.max_model_len or -1)
            return all(_estimate(config, roomy.engine, worker).fit(roomy.engine) for worker in set(other.workers()))
        return False

    alone, machines = replace(cluster, prefill=0, decode=1), cluster.nodes.nnodes
    fewer = {"--prefill 0 --decode 1": alone} if len(cluster.ranks) > 1 else {}
    changes: dict[str, dict[str, object]] = {"--dtype bfloat16": {"dtype": "bfloat16"}} if dtype == "float32" else {}
    if cluster.workers()[0].devices[0].type == "cuda":
        if cluster.engine.gpu_memory_utilization < 0.95:
            changes["--gpu-memory-utilization 0.95"] = {"gpu_memory_utilization": 0.95}
        for ranks in range(machines * max(cluster.ranks) + 1, machines * count_gpus(cluster.engine.device) + 1):
            if fits(changed(cluster, tensor_parallel_size=ranks)) or fits(changed(alone, tensor_parallel_size=ranks)):
                changes[f"--tensor-parallel-size {ranks}"] = {"tensor_parallel_size": ranks}
                break
    singly = fewer | {flags: changed(cluster, **change) for flags, change in changes.items()}
    together = changed(alone, **{name: value for change in changes.values() for name, value in change.items()})
    sufficient = [flags for flags, other in singly.items() if fits(other)]
    return sufficient or ([" ".join(singly)] if fits(together) else [])


def _estimate(config: ModelConfig, settings: EngineSettings, worker: WorkerDevices) -> Need:
    whole, own_bytes = _measure(device := worker.devices[0])
    meter = copy(whole)
    meter.available //= worker.sharers
    utilization = settings.gpu_memory_utilization if device.type == "cuda" else 1
    meter.budget = int(whole.budget * utilization) // worker.sharers
    return estimate(config, settings, worker.shape, device, meter, own_bytes)


def estimate(
    config: ModelConfig,
    settings: EngineSettings,
    shape: Parallelism,
    device: torch.device,
    meter: Meter,
    own_bytes: int,
) -> Need:
    """The need of a worker's last rank, which has the most experts. Only the type of `device` is read."""
    limits, dtype = pick_limits(settings, config, device), pick_dtype(settings.dtype, config, device)
    on_gpu, last = device.type == "cuda", shape.ranks - 1
    build = partial(_outline, config, dtype, storage=settings.kv_storage, limits=limits, drafting=settings.speculation)
    layout, weights, on_host = build(shape._replace(context_ranks=1), rank=last)
    if shape.context_ranks > 1:  # which changes only the cache, and that does not depend on how weights are quantised
        layout = build(shape, quantised=False).cache
    logits = limits.max_seqs * limits.vocab_size * 4
    staging = 0 if on_gpu else STAGING_BYTES * len(layout.groups)
    footprint = Footprint(
        runtime=own_bytes + meter.headroom + (nccl_bytes(shape) if on_gpu else 0),
        weights=weights + (0 if on_gpu else on_host),
        step=_step_elements(config, shape, layout, limits.max_tokens, on_gpu) * dtype.itemsize + _LOGIT_COPIES * logits,
        graphs=_GRAPH_BYTES if on_gpu else 0,
        buffers=logits + SPARE_BLOCKS * (layout.block_bytes + layout.state_bytes) + staging,
        transient=0,
    )
    states = count_states(settings, layout, limits.max_seqs, footprint, meter) * layout.state_bytes
    return Need(layout, limits, replace(footprint, states=states), meter)


def _step_elements(config: ModelConfig, shape: Parallelism, layout: CacheLayout, tokens: int, on_gpu: bool) -> int:
    """The activations at the peak of a step of so many tokens."""
    values, hidden = config.values, config.values.hidden_size
    inner = (getattr(values, "intermediate_size", None) or 4 * hidden) // shape.ranks
    each_token = 6 * hidden + 3 * inner + (getattr(values, "num_experts_per_tok", None) or 0) * hidden
    if shape.context_ranks > 1:  # the gathered queries, and the partial results before and after their exchange
        each_token += 4 * values.num_attention_heads * shape.context_ranks // shape.ranks * layout.storages[0].head_dim
    # A large step dequantises one matrix at a time.
    return tokens * each_token + (2 * inner * hidden if config.quantization and on_gpu else 0)


@cache
def _measure(device: torch.device) -> tuple[Meter, int]:
    """A meter of the whole device, and what this process uses of it, as a worker would.

    It is read once, so that all figures agree.
    """
    meter = GpuMeter(device, utilization=1.0, ranks=1) if device.type == "cuda" else CpuMeter(sharers=1)
    return meter, meter.used()
