from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from disagg.kernels import reference
from disagg.kernels.interface import AttentionShape, Norm, Rotary, Spans
from disagg.protocol.layout import KVLayout
from tests.support.attention import PagedStep
from tests.support.devices import DEVICE, DTYPES, ON_GPU, assert_near, needs_gpu, triton_kernels

STEPS = {
    "decode": [(0, 1), (15, 1), (16, 1), (700, 1), (130, 1)],
    "many decodes": [(length, 1) for length in (900, *range(0, 170, 10))],
    "prefill": [(0, 150), (0, 2), (97, 40)],
    "mixed": [(300, 1), (5, 1), (64, 33), (20, 1), (0, 16)],
}
# query heads, key heads, width, window, block size
GQA_SHAPES = [(8, 2, 128, 0, 16), (7, 1, 64, 50, 16), (2, 2, 80, 0, 5), (4, 2, 256, 17, 32)]
GQA_SHAPES += [(15, 5, 64, 0, 16), (7, 1, 128, 0, 5), (16, 2, 512, 0, 16)] * ON_GPU
# query heads, latent, rotary, key, value
MLA_SHAPES = [(3, 48, 8, 16, 24), (16, 512, 64, 128, 128), (128, 512, 64, 128, 128)][: 3 if ON_GPU else 1]


def gqa_shape(heads, kv_heads, width, window, block_size, dtype, layers=2):
    layout = KVLayout(kind="gqa", layers=layers, heads=kv_heads, head_dim=width, dtype=dtype, block_size=block_size)
    return AttentionShape(layout, heads, frozenset({window}))


def mla_shape(heads, latent, rotary, dtype, layers=2):
    layout = KVLayout(
        kind="mla", layers=layers, heads=1, head_dim=latent + rotary, rope_head_dim=rotary, dtype=dtype, block_size=16
    )
    return AttentionShape(layout, heads)


def by_definition(step, q, keys_and_values, scale, window=0, sinks=None, soft_cap=0.0):
    """Each sequence alone, unpaged, in float64."""
    results = []
    for context, query in zip(step.contexts, q.double().split(step.spans.counts.tolist()), strict=True):
        k, v = keys_and_values(step.entries(context).double())
        age = torch.arange(len(k) - len(query), len(k))[:, None] - torch.arange(len(k))
        hidden = ((age < 0) & bool(step.shape.causal or window) | (age >= (window or len(k)))).to(q.device)
        scores = torch.einsum("qhw,khw->hqk", query, k).mul(scale)
        scores = ((scores / soft_cap).tanh() * soft_cap if soft_cap else scores).masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=2)
        results.append(torch.einsum("hqk,khw->qhw", scores.softmax(dim=-1)[..., : len(k)], v))
    return torch.cat(results)


def check_gqa(step, graph_tokens=None, **options):
    kernels, layout, (window,) = triton_kernels(), step.shape.layout, step.shape.windows
    group, count, scale = step.shape.query_heads // layout.heads, len(step.slots), layout.head_dim**-0.5
    q = step.random(graph_tokens or count, step.shape.query_heads, layout.head_dim)
    expected = reference.attend(q[:count], step.cache, step.metadata(reference), scale, window, **options)
    assert_near(
        expected,
        by_definition(step, q[:count], lambda e: e.repeat_interleave(group, 1).unbind(2), scale, window, **options),
    )
    actual = kernels.attend(q, step.cache, step.metadata(kernels, graph_tokens), scale, window, **options)
    assert_near(actual[:count], expected)


@pytest.mark.parametrize(
    ("window", "width", "dtype"),
    [
        (5, 32, "float32"),
        (40, 32, "float32"),
        *[(5, 64, "bfloat16"), (128, 64, "bfloat16"), (500, 256, "bfloat16"), (500, 512, "float16")] * ON_GPU,
    ],
)
def test_a_window_reads_no_block_that_lies_before_it(window, width, dtype):
    shape, spans = gqa_shape(4, 2, width, window, 4, dtype), [(170, 1), (45, 1), (101, 30), (187, 3)]
    step = PagedStep(shape, spans + [(1300, 700)] * ON_GPU, DEVICE)
    q = step.random(len(step.slots), 4, width)
    expected = by_definition(step, q, lambda entries: entries.repeat_interleave(2, 1).unbind(2), 0.2, window)
    for context, start in zip(step.contexts, step.spans.starts, strict=True):
        step.cache[context[: max(start + 1 - window, 0) // 4 * 4] // 4] = torch.nan
    for kernels in (reference, triton_kernels()):
        assert_near(kernels.attend(q, step.cache, step.metadata(kernels), 0.2, window), expected)


def check_mla(step, key, value):
    kernels, layout, heads = triton_kernels(), step.shape.layout, step.shape.query_heads
    q = step.random(len(step.slots), heads, key + layout.rope_head_dim)
    up = step.random(heads, key + value, layout.latent_dim) * layout.latent_dim**-0.5

    def expand(entries):
        latent, rotary = entries[:, 0, 0].split([layout.latent_dim, layout.rope_head_dim], dim=1)
        k, v = torch.einsum("tl,hwl->thw", latent, up.double()).split([key, value], dim=2)
        return torch.cat([k, rotary[:, None].expand(-1, heads, -1)], dim=2), v

    arguments, scale = (q[..., :key], q[..., key:].contiguous(), up, step.cache), q.shape[-1] ** -0.5
    expected = reference.attend_latent(*arguments, step.metadata(reference), scale)
    assert_near(expected, by_definition(step, q, expand, scale))
    assert_near(kernels.attend_latent(*arguments, step.metadata(kernels), scale), expected)


def rotary_table(width, interleaved):
    angles = torch.rand(8192, width // 2, device=DEVICE) * 6
    return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1), interleaved)


def check_write(step, write):
    """Both give the same queries and entries, and the kernel changes no other slot."""
    results = []
    for kernels in (reference, triton_kernels()):
        step.cache.fill_(torch.nan)
        results.append((write(kernels, step.metadata(kernels)), step.entries(step.slots)))
        assert step.cache.isfinite().sum() == results[-1][1].numel()
    assert_near(results[1][0], results[0][0])
    assert_near(results[1][1], results[0][1])


def check_write_kv(step, rotated=True, normed=True):
    layout = step.shape.layout
    qkv = step.random(len(step.slots), step.shape.query_heads + 2 * layout.heads, layout.head_dim)
    rotary = rotary_table(layout.head_dim, False) if rotated else None
    norms = (Norm(step.random(layout.head_dim), 1e-5), Norm(step.random(layout.head_dim), 1e-5)) if normed else None
    check_write(step, lambda kernels, metadata: kernels.write_kv(qkv, step.cache, metadata, rotary, norms))


def check_write_latent(step, interleaved=True):
    layout, count = step.shape.layout, len(step.slots)
    q = step.random(count, step.shape.query_heads, 16 + layout.rope_head_dim)[..., 16:]
    kv = step.random(count, 32 + layout.head_dim)[:, 32:]
    rotary, norm = rotary_table(layout.rope_head_dim, interleaved), Norm(step.random(layout.latent_dim), 1e-6)
    check_write(step, lambda kernels, metadata: kernels.write_latent(q, kv, step.cache, metadata, rotary, norm))


@pytest.mark.parametrize("kind", [kind for kind in STEPS if ON_GPU or kind != "many decodes"])
@pytest.mark.parametrize("shape", GQA_SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_gqa_matches_the_reference_and_the_definition(dtype, shape, kind):
    check_gqa(PagedStep(gqa_shape(*shape, dtype), STEPS[kind], DEVICE))


@pytest.mark.parametrize("kind", ["decode", "mixed"])
def test_gqa_is_unchanged_by_a_graphs_padding(kind):
    check_gqa(PagedStep(gqa_shape(*GQA_SHAPES[0], DTYPES[1]), STEPS[kind], DEVICE), graph_tokens=64)


@pytest.mark.parametrize("spans", [[(700, 1), (5, 1), (0, 33), (900, 3)], [(400, 2), (0, 1)]], ids=["mixed", "verify"])
@pytest.mark.parametrize(("window", "with_sinks", "soft_cap"), [(0, True, 0.0), (20, True, 0.0), (0, False, 1.5)])
def test_sinks_and_soft_capping_hold_for_whole_and_split_contexts(window, with_sinks, soft_cap, spans):
    step = PagedStep(replace(gqa_shape(8, 2, 64, window, 16, DTYPES[1]), max_verify_tokens=2), spans, DEVICE)
    plan = step.metadata(triton_kernels()).plan
    assert window or (plan.prefills.merges.any() if plan.prefills else plan.decodes[0].merges.any())
    check_gqa(step, sinks=torch.linspace(-2, 7, 8, device=DEVICE) if with_sinks else None, soft_cap=soft_cap)


@pytest.mark.parametrize("width", [512, pytest.param(320, marks=pytest.mark.slow)])
def test_the_widest_heads_have_their_values_divided_among_programs(width):
    step = PagedStep(gqa_shape(8, 1, width, 0, 16, DTYPES[1]), [(70, 1), (0, 20), (500, 3)], DEVICE)
    assert step.metadata(triton_kernels()).plan.prefills.merges.any()
    check_gqa(step)


def test_values_may_be_normed_and_queries_rotated_alone():
    step = PagedStep(gqa_shape(4, 2, 512, 0, 16, DTYPES[1]), STEPS["mixed"], DEVICE)
    qkv, rotary = step.random(len(step.slots), 8, 512), rotary_table(128, False)
    norms = tuple(Norm(step.random(512), 1e-5) for _ in range(3))
    check_write(step, lambda kernels, metadata: kernels.write_kv(qkv, step.cache, metadata, rotary, norms))
    metadata, q = step.metadata(reference), qkv[:, :4].contiguous()
    expected = reference.write_kv(qkv, step.cache, metadata, rotary, norms)
    for kernels in (reference, triton_kernels()):
        assert_near(kernels.rotate_queries(q, metadata, rotary, norms[0]), expected)


# The last two end just past a tile of keys, so a segment there has nothing that their first tokens see.
VERIFY_SPANS = [(400, 5), (0, 1), (3, 9), (127, 2), (62, 5), (125, 9)]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("shape", "dtype"), list(zip(GQA_SHAPES, DTYPES[::-1] * 3, strict=False)), ids=str)
def test_gqa_reads_a_context_once_for_a_token_and_its_drafts(shape, dtype, causal):
    step = PagedStep(replace(gqa_shape(*shape, dtype), max_verify_tokens=9, causal=causal), VERIFY_SPANS, DEVICE)
    plan = step.metadata(triton_kernels(), 32).plan
    assert plan.prefills is None and plan.queries > 1 and (shape[3] or plan.decodes[0].merges.any())
    check_gqa(step, graph_tokens=32)


def test_mla_takes_drafts_as_decodes():
    step = PagedStep(replace(mla_shape(*MLA_SHAPES[-1][:3], DTYPES[1]), max_verify_tokens=9), VERIFY_SPANS[1:], DEVICE)
    assert not step.metadata(triton_kernels()).plan.context_chunks
    check_mla(step, *MLA_SHAPES[-1][3:])


@pytest.mark.parametrize(("kind", "absorbed_tiles"), [*((kind, 0) for kind in STEPS), ("mixed", 64)])
@pytest.mark.parametrize("shape", MLA_SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_mla_matches_the_reference_and_the_definition(dtype, shape, kind, absorbed_tiles, monkeypatch):
    triton_kernels()
    monkeypatch.setattr("disagg.kernels.gpu.attention.plan._MAX_ABSORBED_TILES", absorbed_tiles)
    check_mla(PagedStep(mla_shape(*shape[:3], dtype), STEPS[kind], DEVICE), *shape[3:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_mla_prefill_matches_the_reference_across_context_chunks(dtype, monkeypatch):
    kernels = triton_kernels()
    monkeypatch.setattr("disagg.kernels.gpu.attention.mla_plan._EXPANDED_VECTORS", 3 * 48)
    step = PagedStep(mla_shape(*MLA_SHAPES[0][:3], dtype), STEPS["prefill"], DEVICE)
    assert len(step.metadata(kernels).plan.context_chunks) == 7
    check_mla(step, *MLA_SHAPES[0][3:])


@pytest.mark.parametrize("shape", MLA_SHAPES, ids=str)
def test_an_mla_prompt_over_a_long_context_splits_each_chunk(shape, monkeypatch):
    kernels = triton_kernels()
    monkeypatch.setattr("disagg.kernels.gpu.attention.plan._MAX_ABSORBED_TILES", 0)
    monkeypatch.setattr("disagg.kernels.gpu.attention.mla_plan._EXPANDED_VECTORS", shape[0] * 1024)
    step = PagedStep(mla_shape(*shape[:3], DTYPES[1]), [(40, 1), (2100, 30), (0, 3)], DEVICE)
    chunks = step.metadata(kernels).plan.context_chunks
    assert len(chunks) == 3 and (chunks[0].splits > 1 or shape[0] == 128)
    check_mla(step, *shape[3:])


@pytest.mark.parametrize(
    ("shape", "rotated", "normed"), list(zip(GQA_SHAPES[:4], [1, 1, 1, 0], [0, 1, 1, 0], strict=True))
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_kv_write_matches_the_reference(dtype, shape, rotated, normed):
    check_write_kv(PagedStep(gqa_shape(*shape, dtype), STEPS["mixed"], DEVICE), rotated, normed)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_latent_write_matches_the_reference(dtype, interleaved):
    check_write_latent(PagedStep(mla_shape(*MLA_SHAPES[-1][:3], dtype), STEPS["mixed"], DEVICE), interleaved)


def test_a_graphs_padding_writes_nothing():
    kernels, step = triton_kernels(), PagedStep(gqa_shape(*GQA_SHAPES[0], DTYPES[1]), STEPS["decode"], DEVICE)
    step.storage.tensor.fill_(torch.nan)
    step.slots.fill_(-1)
    kernels.write_kv(step.random(5, 12, 128), step.cache, step.metadata(kernels), rotary_table(128, False))
    assert step.storage.tensor.isnan().all()


@needs_gpu
def test_attention_and_kv_writes_reach_offsets_beyond_32_bits():
    """With Llama-8B's layout an element's index passes 2**31 at block 2,048."""
    spans = [(3000, 1), (40, 1), (900, 300)]
    step = PagedStep(gqa_shape(32, 8, 128, 0, 16, "bfloat16", layers=32), spans, DEVICE, first_block=4200)
    check_gqa(step)
    check_write_kv(step, normed=False)
    del step
    step = PagedStep(mla_shape(16, 512, 64, "bfloat16", layers=27), spans, DEVICE, first_block=17500)
    assert step.cache.stride(0) * 17500 > 2**32
    check_mla(step, 128, 128)
    check_write_latent(step)


@pytest.mark.parametrize("window", [0, 300])
@pytest.mark.parametrize("lengths", [[1], [32768] + [1024] * 63, [65] * 200, list(range(1, 4000, 37))], ids=len)
def test_decode_partitions_cover_each_context_once_and_evenly(lengths, window):
    shape = gqa_shape(8, 2, 128, window, 16, "float16")
    ones = np.ones(len(lengths), int)
    plan = triton_kernels().planner(shape, 256, 256, DEVICE).plan(Spans(ones, np.array(lengths) - 1, ones, ones))
    partitions, segments = plan.decodes[window].partitions.tolist(), plan.decodes[window].segments.tolist()
    covered = [[] for _ in lengths]
    for token, _, first, end, _ in segments[: partitions[-1]]:
        covered[token] += range(first, end)
    assert covered == [list(range(max(length - window, 0) if window else 0, length)) for length in lengths]
    tiles = [-(-(end - first) // plan.decode_tiling.columns) for _, _, first, end, _ in segments[: partitions[-1]]]
    loads = [sum(tiles[low:high]) for low, high in pairwise(partitions)]
    share, uncut = -(-sum(tiles) // len(loads)), len(tiles) == len(lengths)
    assert max(loads) == share or (uncut and max(loads) <= 1.04 * share)


def test_a_batch_that_divides_nearly_evenly_leaves_nothing_to_merge():
    shape = AttentionShape(KVLayout(kind="gqa", layers=1, heads=2, head_dim=64, dtype="float16", block_size=16), 4)
    planner, ones = triton_kernels().planner(shape, 8192, 8192, DEVICE), np.ones(8192, int)
    count = 31 * (len(planner.plan(Spans(ones, ones, ones, ones)).decodes[0].partitions) - 1) - 1
    work = planner.plan(Spans(ones[:count], 1023 * ones[:count], ones[:count], ones)).decodes[0]
    assert not work.merges.any() and work.partitions[-1] == count
