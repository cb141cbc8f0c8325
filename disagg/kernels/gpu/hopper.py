"""What the Hopper kernels share. They are in Gluon, Triton's lower-level language.

In each, one group of four warps only fetches tiles into a ring in shared memory, and two other groups compute.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from disagg.kernels.gpu.attention.softmax import LOWEST

ROWS = gl.constexpr(64)  # of one group's products

# Triton 3.9 has only the first of each pair of names, and 3.6 only the second.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


class Ring(NamedTuple):
    """For each stage, a barrier that says it is full and one that says it is empty. Turns use the stages in order."""

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.constexpr_function
def row_major(width: int, bits: int = 16) -> gl.BlockedLayout:
    """Sixteen bytes to a thread."""
    threads = width * bits // 128
    return gl.BlockedLayout([1, 128 // bits], [32 // threads, threads], [4, 1], [1, 0])


@gluon.constexpr_function
def accumulator(columns: int, operand_bits: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operand_bits])


@gluon.jit
def make_tiles(
    dtype: gl.constexpr, STAGES: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HEIGHT, WIDTH], dtype)
    return gl.allocate_shared_memory(dtype, [STAGES, HEIGHT, WIDTH], layout)


@gluon.jit
def make_ring(STAGES: gl.constexpr, FETCHERS: gl.constexpr = 128) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=FETCHERS)
        mbarrier.init(empty.index(stage), count=2)  # each computing group
    return Ring(full, empty)


@gluon.jit
def when_empty(ring: Ring, turn: gl.tensor) -> gl.tensor:
    stage = turn % ring.empty.shape[0]
    mbarrier.wait(ring.empty.index(stage), (turn // ring.empty.shape[0] & 1) ^ 1)
    return stage


@gluon.jit
def fetch_rows(tile: gl.shared_memory_descriptor, rows: gl.tensor, real: gl.tensor) -> None:
    """Rows that are not real become 0, so NaN in an unwritten slot is never read."""
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout.parent))
    async_load(tile, rows[:, None] + columns[None, :], real[:, None], cache_modifier=".cg")


@gluon.jit
def mark_full(ring: Ring, stage: gl.tensor) -> None:
    """It takes effect when the fetches have landed."""
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def when_full(ring: Ring, turn: gl.tensor) -> gl.tensor:
    stage = turn % ring.full.shape[0]
    mbarrier.wait(ring.full.index(stage), turn // ring.full.shape[0] & 1)
    return stage


@gluon.jit
def mark_empty(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(turn % ring.empty.shape[0]))


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, accumulator(COLUMNS))


@gluon.jit
def start_softmax(KEYS: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = gl.SliceLayout(1, accumulator(KEYS))
    return gl.full([ROWS], LOWEST, gl.float32, layout), gl.zeros([ROWS], gl.float32, layout)


@gluon.jit
def hide_after(scores: gl.tensor, last_seen: gl.tensor) -> gl.tensor:
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    return gl.where(columns[None, :] <= last_seen, scores, -float("inf"))


@gluon.jit
def softmax(scores: gl.tensor, peak: gl.tensor, mass: gl.tensor, scale: float) -> gl.tuple:
    """This tile's weights, the factor for what came before it, and the new maximum and denominator."""
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, decay, new_peak, mass * decay + gl.sum(weights, 1)


@gluon.jit
def as_operand(weights: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.convert_layout(weights.to(values.dtype), gl.DotOperandLayout(0, accumulator(values.shape[-1]), 2))


@gluon.jit
def scale_rows(total: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return total * gl.convert_layout(factors, gl.SliceLayout(1, total.type.layout))[:, None]
