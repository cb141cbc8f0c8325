"""Ranks that each hold some of a sequence's blocks, against one rank that holds them all."""

import msgspec
import numpy as np
import pytest
import torch

from disagg.distributed.collectives import RankGroup
from disagg.kernels import reference
from disagg.kernels.context_parallel import over_context_ranks
from disagg.kernels.interface import AttentionShape, Norm
from disagg.kernels.selection import in_format
from disagg.protocol.layout import KVLayout
from tests.support.attention import Sequences
from tests.support.devices import DEVICE, ON_GPU, assert_near, slow_if_interpreted, triton_kernels

# Each step's tokens for each sequence: prompts that end before the last rank's first block, at the edge of a block and
# at that of a stripe, then decodes, then drafts that cross an edge, and then a chunk beside decodes.
STEPS = [[1, 8, 24, 35], [1, 1, 1, 1], [0, 3, 3, 5], [1, 1, 0, 9]]
TILED_STEPS = [[1, 128, 383, 508], [1, 1, 1, 1], [0, 3, 3, 5], [1, 1, 0, 130]]  # the same for kvarn4's blocks
STEPS += [[0, 0, 900, 0], [1, 1, 1, 1], [2, 2, 2, 2]] * ON_GPU
# ranks, the query heads of each, and MLA's latent or GQA's head
SHAPES = [("mla", 3, 2, 32, "float32"), ("gqa", 3, 2, 64, "float32")]
SHAPES += [("mla", 4, 8, 512, "bfloat16"), ("mla", 16, 8, 512, "bfloat16"), ("gqa", 4, 4, 128, "bfloat16")] * ON_GPU


class Arrival(Exception):
    """A rank has reached a collective that others have not."""


class InTurn(RankGroup):
    """Ranks in one thread. Each is run from the start again until the others have given all that it needs."""

    def __init__(self, rank, size, sent):
        super().__init__(rank, size)
        self._sent = sent

    def _exchange(self, name, x):
        self._sent.setdefault(name, {}).setdefault(self.rank, x)
        if len(self._sent[name]) < self.size:
            raise Arrival
        return torch.stack([self._sent[name][rank] for rank in range(self.size)])

    def all_gather(self, x):
        return self._exchange("queries", x)

    def all_to_all(self, parts):
        return self._exchange("results", parts)[:, self.rank].contiguous()


class AttendingOnce:
    """Kernels that give a rank which is run again its earlier result, since kvarn4's attention also writes."""

    def __init__(self, kernels):
        self._kernels, self._result = kernels, None

    def __getattr__(self, name):
        return getattr(self._kernels, name)

    def attend_partial(self, *arguments):
        self._result = self._result or self._kernels.attend_partial(*arguments)
        return self._result


def on_every_rank(kernels, size, work):
    sent, results = {}, {}
    ranks = [over_context_ranks(AttendingOnce(kernels), InTurn(rank, size, sent)) for rank in range(size)]
    while len(results) < size:
        for rank in set(range(size)) - set(results):
            try:
                results[rank] = work(ranks[rank], rank)
            except Arrival:
                continue
    return torch.cat([results[rank] for rank in range(size)], dim=1)


@pytest.mark.parametrize(("kind", "ranks", "heads", "width", "dtype"), SHAPES)
@pytest.mark.parametrize(
    ("is_triton", "kv_format"),
    [
        *((False, each) for each in ("plain", "fp8", "kvarn4")),
        (True, "plain"),
        *(pytest.param(True, each, marks=slow_if_interpreted) for each in ("fp8", "kvarn4")),
    ],
)
def test_attention_over_dealt_blocks_is_that_over_the_whole_context(
    is_triton, kv_format, kind, ranks, heads, width, dtype
):
    kernels = in_format(triton_kernels() if is_triton else reference, kv_format)
    plain = reference if kv_format == "plain" else kernels  # the interpreter rounds in a way of its own
    all_counts, block_size = (TILED_STEPS, 128) if kv_format == "kvarn4" else (STEPS, 8)
    rotary, lengths, key = (width // 8 * 2 if width < 512 else 64) * (kind == "mla"), np.sum(all_counts, axis=0), 16
    layout = KVLayout(
        kind=kind, layers=1, heads=1, head_dim=width + rotary, rope_head_dim=rotary, dtype=dtype, format=kv_format,
        block_size=block_size,
    )  # fmt: skip
    whole = Sequences(AttentionShape(layout, ranks * heads), plain, lengths, DEVICE, 1100)
    shards = [msgspec.structs.replace(layout, shard=(rank, ranks), context_ranks=ranks) for rank in range(ranks)]
    pools = [Sequences(AttentionShape(shard, heads), kernels, lengths, DEVICE, 1100) for shard in shards]
    up, norm = whole.random(ranks * heads, 2 * key, width) * width**-0.5, Norm(whole.random(width), 1e-6)

    def attend(kernels, pool, metadata, own, q, kv):
        if kind == "gqa":
            q = kernels.write_kv(torch.cat([q[:, own], kv], dim=1), pool.cache, metadata)
            return kernels.attend(q, pool.cache, metadata, width**-0.5)
        q_rotary = kernels.write_latent(q[:, own, key:], kv[:, 0], pool.cache, metadata, None, norm)
        return kernels.attend_latent(q[:, own, :key], q_rotary, up[own], pool.cache, metadata, 0.2)

    def step(kernels, plain, counts, padding):
        count, size = sum(counts), sum(counts) + padding
        q, kv = (
            whole.random(size, ranks * heads, key + rotary if rotary else width),
            whole.random(size, 2, width + rotary),
        )
        expected = attend(plain, whole, whole.advance(counts, kernels=plain), slice(None), q[:count], kv[:count])
        steps = [pool.advance(counts, size, kernels) for pool in pools]

        def work(kernels, rank):
            return attend(kernels, pools[rank], steps[rank], slice(rank * heads, (rank + 1) * heads), q, kv)

        assert_near(on_every_rank(kernels, ranks, work)[:count], expected)

    for counts in all_counts:
        if is_triton and not ON_GPU and sum(counts) > 1000:  # the interpreter would take many minutes over so many
            step(in_format(reference, kv_format), in_format(reference, kv_format), counts, padding=0)
        else:
            step(kernels, plain, counts, padding=2 * is_triton)
