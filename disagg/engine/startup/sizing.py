"""The pool's size and the longest context, from what was measured."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from disagg.config.errors import DisaggError
from disagg.config.settings import EngineSettings
from disagg.engine.startup.meters import GIB, Meter, gpus_of_machine
from disagg.kvcache.layout import CacheLayout


class HostUse(NamedTuple):
    """What an engine's caller will take of the host's memory."""

    staging_bytes: int = 0
    tier_bytes: int | None = 0  # None is what can be spared


NO_HOST_USE = HostUse()


def in_units(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


@dataclass(frozen=True, slots=True)
class Footprint:
    """Bytes that an engine needs besides its pool."""

    runtime: int  # the interpreter, or the CUDA context; the libraries; headroom
    weights: int
    step: int
    graphs: int
    buffers: int
    transient: int  # the part of `step` that is free between steps
    states: int = 0

    @property
    def total(self) -> int:
        return self.runtime + self.weights + self.step + self.graphs + self.buffers + self.states

    def table(self, layout: CacheLayout, num_blocks: int, max_model_len: int, host_blocks: int) -> str:
        host_tokens = layout.tier_tokens(layout.tier_sizes(host_bytes := host_blocks * layout.block_bytes)[0])
        rows = {name: in_units(getattr(self, name)) for name in ("runtime", "weights", "step", "graphs", "buffers")}
        states = self.states and self.states // layout.state_bytes
        rows |= {"states": in_units(self.states)} if states else {}
        rows |= {"pool": in_units(num_blocks * layout.block_bytes), "tokens": f"{layout.capacity_tokens(num_blocks):,}"}
        rows |= {"host": in_units(host_bytes)} if host_bytes else {}
        notes = {
            "host": f"{host_tokens:,} more tokens, for prefixes that are evicted",
            "states": f"{states:,} of {in_units(layout.state_bytes)}",
            "pool": f"{num_blocks:,} blocks of {layout.block_size}",
            "tokens": f"up to {max_model_len:,} a request",
        }
        return "\n".join(f"  {name:<8}{value:>12}  {notes.get(name, '')}".rstrip() for name, value in rows.items())


def count_states(
    settings: EngineSettings, layout: CacheLayout, max_seqs: int, footprint: Footprint, meter: Meter
) -> int:
    """How many recurrent states to keep: two for each sequence, in at most half of the memory that is left."""
    if not layout.state_bytes:
        return 0
    room = min(meter.budget, meter.available) - footprint.total
    room = min(room // 2, room - (_asked_bytes(settings, layout) or 0), meter.default_pool_limit or room)
    return max(min(2 * max_seqs, room // layout.state_bytes), 2)


def _asked_bytes(settings: EngineSettings, layout: CacheLayout) -> int | None:
    return settings.num_kv_blocks * layout.block_bytes if settings.num_kv_blocks else settings.kv_cache_memory_bytes


def count_blocks(settings: EngineSettings, layout: CacheLayout, footprint: Footprint, meter: Meter) -> int:
    budget, available, limit = meter.budget, meter.available, meter.default_pool_limit
    if (asked := _asked_bytes(settings, layout)) is not None:
        flag = "--num-kv-blocks" if settings.num_kv_blocks else "--kv-cache-memory-bytes"
        if asked < layout.block_bytes:
            raise DisaggError(f"too little memory: {flag} {asked} is less than one block of {layout.block_bytes} bytes")
        if asked > (room := max(available - footprint.total, 0)):
            raise DisaggError(
                f"too little memory: a pool of {in_units(asked)} was asked for, but only {in_units(room)} "
                f"({room // layout.block_bytes} blocks) is left beside the model: lower {flag}"
            )
        return asked // layout.block_bytes
    room = min(budget, available) - footprint.total
    if room < layout.block_bytes:
        advice = "raise --gpu-memory-utilization" if limit is None and budget < available else "free some memory"
        raise DisaggError(
            f"too little memory: this worker may use {in_units(min(budget, available))}, but needs "
            f"{in_units(footprint.total)} before any KV (weights {in_units(footprint.weights)}, a step "
            f"{in_units(footprint.step)}): {advice}, lower --max-num-batched-tokens, or run fewer workers on the device"
        )
    return min(room, limit or room) // layout.block_bytes


def count_host_blocks(
    asked: int | None, free: int, layout: CacheLayout, pool_blocks: int, device: torch.device, sharers: int
) -> int:
    """The size of one rank's host tier, as so many whole blocks. A hybrid's states take a share of those bytes.

    By default, all the ranks that the machine may have share half of its `free` bytes.
    """
    # A pool on the host counts as room until it has been written.
    room = free - (sharers * pool_blocks * layout.block_bytes if device.type == "cpu" else 0)
    ranks = sharers * (gpus_of_machine() if device.type == "cuda" else 1)
    blocks = (max(room - GIB, 0) // (2 * ranks) if asked is None else asked) // layout.block_bytes
    is_usable = all(layout.tier_sizes(blocks * layout.block_bytes))
    if asked and not (is_usable and asked <= room):
        least = 2 * (layout.state_bytes + layout.block_bytes) if layout.state_bytes else layout.block_bytes
        limits = f"from {least} bytes to the {in_units(max(room, 0))} that are free"
        raise DisaggError(f"--kv-host-cache-bytes {asked} does not fit: give {limits}, or 0 for no host tier")
    return blocks if is_usable else 0


def fit_length(asked: int | None, longest: int, fitting: int) -> int:
    """The longest context to serve, if the pool holds a sequence of `fitting` tokens.

    `longest` is the length that was asked for, or else the model's own limit.
    """
    if longest <= fitting:
        return longest
    if asked == -1 and fitting >= 2:
        return fitting
    if fitting < 2:
        raise DisaggError("the KV pool has too few blocks for any request: give it more memory")
    raise DisaggError(
        f"a context of {longest} tokens does not fit in the KV pool's memory, which holds {fitting}: pass "
        f"--max-model-len {fitting} (or -1, for the most that fits), or give the pool more memory"
    )
