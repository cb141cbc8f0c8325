"""How the two consumers of `gqa_hopper` divide a head of 512, whose accumulator does not fit in one's registers.

Both take the same rows, and each takes half of the channels of the queries, the keys and the values. Each then has
only half of every score's sum, so they exchange those and both compute the same softmax.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from disagg.kernels.gpu import hopper
from disagg.kernels.gpu.hopper import ROWS

MAX_CHANNELS = gl.constexpr(256)  # of one consumer

_SCORES = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))  # four rows' runs of 32 bytes never share a bank


@gluon.jit
def make_exchange_barrier() -> gl.shared_memory_descriptor:
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=2)
    return barrier


@gluon.jit
def own_channels(tile: gl.shared_memory_descriptor, CONSUMER: gl.constexpr) -> gl.shared_memory_descriptor:
    """A tile is stored 64 channels at a time, so each half of a wide one is contiguous."""
    if tile.shape[1] > MAX_CHANNELS:
        own = hopper.reinterpret(tile, tile.dtype, [2, tile.shape[0], MAX_CHANNELS], tile.layout).index(CONSUMER)
    else:
        own = tile
    return own


@gluon.jit
def exchange_scores(
    scores: gl.tensor,
    keys: gl.shared_memory_descriptor,
    barrier: gl.shared_memory_descriptor,
    step: gl.tensor,
    CONSUMER: gl.constexpr,
) -> gl.tensor:
    """Add the other consumer's sums. To save shared memory, each writes over its half of the `keys` just used."""
    quarters = hopper.reinterpret(keys, gl.float32, [4, ROWS, keys.shape[0]], _SCORES)
    hopper.barrier()
    quarters.index(2 * CONSUMER).store(scores)
    hopper.barrier()
    mbarrier.arrive(barrier)
    mbarrier.wait(barrier, step & 1)
    scores += quarters.index(2 - 2 * CONSUMER).load(scores.type.layout)
    hopper.barrier()
    return scores
