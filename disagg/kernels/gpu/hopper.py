"""What the Hopper kernels share. They are written in Gluon, Triton's lower-level language.

Each has three warp groups: a producer that only loads tiles into a ring in shared memory, and two consumers that
compute.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma

from disagg.kernels.gpu.attention.softmax import LOWEST

ROWS = gl.constexpr(64)  # of one consumer's matmuls
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # a vector with one element for each thread
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
CODE_ROWS = gl.constexpr(gl.SwizzledSharedLayout(64, 1, 2, [1, 0]))  # two rows' runs of 64 bytes never share a bank

# Triton 3.9 has only the first of each pair of names, and 3.6 only the second.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


class Ring(NamedTuple):
    """A ring buffer's barriers: for each stage, one that says it is full and one that says it is empty.

    A loop's steps use the stages in order.
    """

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.constexpr_function
def row_major(width: int, bits: int = 16) -> gl.BlockedLayout:
    """A row-major layout that gives each thread sixteen bytes."""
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
def make_ring(STAGES: gl.constexpr, PRODUCERS: gl.constexpr = 128, CONSUMERS: gl.constexpr = 2) -> Ring:
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=PRODUCERS)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    return Ring(full, empty)


@gluon.jit
def wait_empty(ring: Ring, step: gl.tensor) -> gl.tensor:
    stage = step % ring.empty.shape[0]
    mbarrier.wait(ring.empty.index(stage), (step // ring.empty.shape[0] & 1) ^ 1)
    return stage


@gluon.jit
def fetch_rows(tile: gl.shared_memory_descriptor, rows: gl.tensor, valid: gl.tensor, length: gl.tensor = None) -> None:
    """Start loading rows into a tile. Invalid rows become 0, so a NaN in an unwritten slot is never read.

    So do the columns past the rows' `length`, if that is given.
    """
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout.parent))[None, :]
    mask = valid[:, None] if length is None else valid[:, None] & (columns < length)
    async_load(tile, rows[:, None] + columns, mask, cache_modifier=".cg")


@gluon.jit
def mark_full(ring: Ring, stage: gl.tensor) -> None:
    """Mark a stage as full, once the loads that were started have landed."""
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def mark_written(ring: Ring, stage: gl.tensor) -> None:
    """Mark a stage as full, after this warp group has filled it with ordinary stores."""
    fence_async_shared()
    barrier()
    mbarrier.arrive(ring.full.index(stage), count=128)


@gluon.jit
def wait_full(ring: Ring, step: gl.tensor) -> gl.tensor:
    stage = step % ring.full.shape[0]
    mbarrier.wait(ring.full.index(stage), step // ring.full.shape[0] & 1)
    return stage


@gluon.jit
def mark_empty(ring: Ring, step: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(step % ring.empty.shape[0]))


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, accumulator(COLUMNS))


@gluon.jit
def init_softmax(KEYS: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = gl.SliceLayout(1, accumulator(KEYS))
    return gl.full([ROWS], LOWEST, gl.float32, layout), gl.zeros([ROWS], gl.float32, layout)


@gluon.jit
def mask_after(scores: gl.tensor, last_visible: gl.tensor) -> gl.tensor:
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    return gl.where(columns[None, :] <= last_visible, scores, -float("inf"))


@gluon.jit
def softmax(scores: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, scale: float) -> gl.tuple:
    """One step of the online softmax.

    It returns this tile's weights, the factor for the earlier accumulator, and the new row maximum and row sum.
    """
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - new_max[:, None]), gl.exp2(row_max - new_max)
    return weights, decay, new_max, row_sum * decay + gl.sum(weights, 1)


@gluon.jit
def as_operand(weights: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.convert_layout(weights.to(values.dtype), gl.DotOperandLayout(0, accumulator(values.shape[-1]), 2))


@gluon.jit
def scale_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]
