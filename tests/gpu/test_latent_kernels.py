"""MLA's kernels at DeepSeek's widths, which on an H100 are the Hopper ones, beside the reference kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.sparse import HEAD, LATENT, ROTARY, SCALE, latent_shape
from disagg.kernels import reference
from disagg.kernels.interface import IndexShape, Norm
from disagg.kernels.selection import in_format
from disagg.kvcache.storage import KVStorage
from disagg.protocol.layout import KVLayout
from tests.support.attention import Sequences
from tests.support.devices import DEVICE, assert_near, triton_kernels

INDEX = IndexShape(KVLayout(kind="index", layers=1, heads=1, head_dim=128, dtype="bfloat16", block_size=16), 2048, 1)


def whole_numbers(*shape):
    """Their scores are exact in any order of summation, so both sets of kernels pick the same tokens."""
    return torch.randint(-2, 3, shape, device=DEVICE).bfloat16()


def compare_steps(shape, prompts, steps):
    """Ours write the prompts. Each later step then runs on both, from the same cache."""
    torch.manual_seed(0)
    both = [in_format(each, shape.layout.format) for each in (triton_kernels(), reference)]
    pools = [Sequences(shape, each, np.sum([prompts, *steps], axis=0), DEVICE, 4096) for each in both]
    random, heads = pools[0].random, shape.query_heads
    up, norm = random(heads, 2 * HEAD, LATENT) * LATENT**-0.5, Norm(1 + random(LATENT) / 4, 1e-6)
    index_keys = KVStorage(INDEX.layout, pools[0].tables.size, DEVICE).layers[0]
    index_keys.copy_(whole_numbers(*index_keys.shape))

    def inputs(counts):
        size = sum(counts)
        indexer = whole_numbers(size, 64, 128), whole_numbers(size, 64)
        return random(size, heads, HEAD + ROTARY), random(size, LATENT + ROTARY), indexer

    def attend(kernels, pool, counts, q, kv, indexer):
        metadata = pool.advance(counts)
        q_rotary = kernels.write_latent(q[..., HEAD:], kv, pool.cache, metadata, None, norm)
        if shape.index is None:
            return kernels.attend_latent(q[..., :HEAD], q_rotary, up, pool.cache, metadata, SCALE)
        kernels.pick_keys(*indexer, index_keys, metadata, shape.index)
        return kernels.attend_picked_latent(q[..., :HEAD], q_rotary, up, pool.cache, metadata, SCALE)

    while (counts := np.minimum(prompts - pools[0].lengths, 4096 // len(prompts)).tolist()) != [0] * len(prompts):
        attend(both[0], pools[0], counts, *inputs(counts))
    for counts in steps:
        pools[1].cache.copy_(pools[0].cache)
        pools[1].lengths, given = pools[0].lengths.copy(), inputs(counts)
        assert_near(*(attend(kernels, pool, counts, *given) for kernels, pool in zip(both, pools, strict=True)))


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("kv_format", ["plain", "fp8", "kvarn4"])
def test_decodes_and_drafts_over_ragged_contexts(kv_format, heads):
    shape = replace(latent_shape(heads, kv_format), max_verify_tokens=5)
    compare_steps(shape, [2, 126, 254, 700, 3000, 12_030], [[1] * 6, [1] * 6, [1] * 6, [5, 1, 3, 2, 5, 4]])


@pytest.mark.parametrize("kv_format", ["plain", "fp8"])
def test_attention_over_picks_from_contexts_on_both_sides_of_the_budget(kv_format):
    shape = replace(latent_shape(128, kv_format), index=INDEX)
    compare_steps(shape, [40, 2047, 5000, 20_001], [[1] * 4, [1] * 4, [3, 1, 40, 70]])


@pytest.mark.parametrize(("budget", "pooled"), [(2048, 1), (2048, 4)])
def test_the_best_scores_of_long_rows_are_found_exactly(budget, pooled):
    from disagg.kernels.gpu.sparse.top_k import pick_best

    index, lengths = IndexShape(INDEX.layout, budget, pooled), [100_003, 262_144, 8193, 8192, 2060, 100_000, 100_000]
    pool = Sequences(replace(latent_shape(16), index=index), triton_kernels(), lengths, DEVICE)
    pool.lengths += [each - 1 for each in lengths]
    metadata, scores = pool.advance([1] * len(lengths)), torch.randn(len(lengths), max(lengths), device=DEVICE)
    scores[-2].round_()  # so that thousands tie at the threshold
    scores[-1] += torch.linspace(0, 100, max(lengths), device=DEVICE)  # so that the best are neighbours
    pick_best(scores.clone(), slice(0, len(lengths)), metadata, index)
    for row, picks, table, length in zip(scores, metadata.plan.picks, pool.tables, lengths, strict=False):
        best = row[: length // pooled].argsort(descending=True, stable=True)[: budget // pooled].cpu().numpy()
        positions = (best[:, None] * pooled + np.arange(pooled)).ravel()
        assert sorted(picks[:budget].tolist()) == sorted(table[positions // 16] * 16 + positions % 16)
