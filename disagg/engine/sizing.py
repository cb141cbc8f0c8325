"""The pool's size and the longest context, from what was measured."""

from dataclasses import dataclass

from disagg.engine.meters import Meter
from disagg.protocol.errors import DisaggError
from disagg.protocol.layout import KVLayout
from disagg.protocol.settings import EngineSettings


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

    @property
    def total(self) -> int:
        return self.runtime + self.weights + self.step + self.graphs + self.buffers

    def table(self, layout: KVLayout, num_blocks: int, max_model_len: int) -> str:
        rows = {name: in_units(getattr(self, name)) for name in ("runtime", "weights", "step", "graphs", "buffers")}
        rows |= {"pool": in_units(num_blocks * layout.block_bytes), "tokens": f"{layout.paging.capacity(num_blocks):,}"}
        notes = {
            "pool": f"{num_blocks:,} blocks of {layout.block_size}",
            "tokens": f"up to {max_model_len:,} a request",
        }
        return "\n".join(f"  {name:<8}{value:>12}  {notes.get(name, '')}".rstrip() for name, value in rows.items())


def count_blocks(settings: EngineSettings, layout: KVLayout, footprint: Footprint, meter: Meter) -> int:
    budget, available, limit = meter.budget, meter.available, meter.default_pool_limit
    asked = settings.num_kv_blocks * layout.block_bytes if settings.num_kv_blocks else settings.kv_cache_memory_bytes
    if asked is not None:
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


def fit_length(asked: int | None, longest: int, capacity_tokens: int) -> int:
    """`longest` is what the engine was built for: the length asked for, or else the model's own limit."""
    if longest <= capacity_tokens:
        return longest
    if asked == -1 and capacity_tokens >= 2:
        return capacity_tokens
    if capacity_tokens < 2:
        raise DisaggError("the KV pool has too few blocks for any request: give it more memory")
    raise DisaggError(
        f"a context of {longest} tokens does not fit in the KV pool's memory, which holds {capacity_tokens}: pass "
        f"--max-model-len {capacity_tokens} (or -1, for the most that fits), or give the pool more memory"
    )
