"""Sparse attention's kernels, beside their definition in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from disagg.kernels import reference
from disagg.kernels.interface import AttentionShape, IndexRule, IndexShape, Norm, Rotary
from disagg.kernels.recurrence import StatePlanner, StateShape
from disagg.kernels.reference import fp8, indexer
from disagg.kernels.selection import in_format
from disagg.kvcache.storage import KVStorage
from disagg.protocol.layout import KVLayout
from tests.kv.test_quantized_kernels import convert_as_a_gpu_does
from tests.support.attention import Sequences
from tests.support.devices import DEVICE, DTYPES, ON_GPU, assert_near, triton_kernels

HEAD, INDEX_HEAD, INDEX_HEADS, ROTARY, BLOCK = 32, 24, 3, 8, 6


@pytest.fixture(params=["reference", "triton"])
def kernels(request):
    torch.manual_seed(0)
    return reference if request.param == "reference" else triton_kernels()


def make_shape(kind, dtype, budget, pooled, kv_format="plain"):
    common = {"layers": 2, "dtype": dtype, "block_size": BLOCK}
    index_format = kv_format if pooled == 1 else "plain"
    index = IndexShape(
        KVLayout(kind="index", heads=1, head_dim=INDEX_HEAD, format=index_format, **common), budget, pooled
    )
    sizes = {"heads": 2, "head_dim": HEAD} if kind == "gqa" else {"heads": 1, "head_dim": 40, "rope_head_dim": ROTARY}
    return AttentionShape(KVLayout(kind=kind, format=kv_format, **sizes, **common), 4, index=index)


def index_cache(shape, sequences):
    storage = KVStorage(shape.index.layout, sequences.tables.size, DEVICE)
    storage.rows.fill_(-1)  # NaN
    return storage.layers[-1]


def rotary_table(interleaved):
    angles = torch.outer(torch.arange(64.0), 0.5 ** torch.arange(ROTARY // 2))
    return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1).to(DEVICE), interleaved)


def turned(x, rotary, positions):
    """RoPE as a product of complex numbers, on the first channels of `[token, head, channel]`."""
    cos, sin = rotary.table[positions, None].double().chunk(2, dim=-1)
    a, b = (slice(0, ROTARY, 2), slice(1, ROTARY, 2)) if rotary.interleaved else (slice(4), slice(4, ROTARY))
    x, pairs = x.clone(), torch.complex(x[..., a], x[..., b]) * torch.complex(cos, sin)
    x[..., a], x[..., b] = pairs.real, pairs.imag
    return x


def normed(x, norm, bias=None):
    x = x if bias is None else x - x.mean(-1, True)
    return x / (x.square().mean(-1, True) + norm.eps).sqrt() * norm.weight + (0 if bias is None else bias)


@pytest.mark.parametrize(("pooled", "dtype"), [(1, DTYPES[0]), (4, DTYPES[1])])
def test_index_keys_are_pooled_across_steps_blocks_and_rejected_drafts(kernels, pooled, dtype):
    shape = make_shape("gqa", dtype, 8, pooled)
    sequences = Sequences(shape, kernels, [20, 20], DEVICE)
    gains = [Norm(1 + sequences.random(INDEX_HEAD) / 4, 1e-5) for _ in "kq"]
    extras = (sequences.random(INDEX_HEAD), None) if pooled == 1 else (None, gains[1])
    rule, cache = IndexRule(shape.index, rotary_table(pooled == 1), gains[0], *extras), index_cache(shape, sequences)
    keys = torch.zeros(2, 20, INDEX_HEAD, dtype=torch.float64, device=DEVICE)
    for counts, rejected in [([1, 7], 0), ([2, 6], 3), ([1, 1], 0), ([5, 2], 0)]:
        metadata, heads = sequences.advance(counts), sequences.random(sum(counts), INDEX_HEADS + 1, INDEX_HEAD)
        q = kernels.write_index(heads[:, :-1], heads[:, -1], cache, metadata, rule)
        expected = normed(heads[:, :-1].double(), gains[1]) if rule.query_norm else heads[:, :-1].double()
        assert_near(q, turned(expected, rule.rotary, metadata.positions))
        keys[sequences.spans.token_coordinates] = heads[:, -1].double()
        sequences.lengths[1] -= rejected
    for own, table, length in zip(keys, sequences.tables, sequences.lengths, strict=True):
        means = own[: length - length % pooled].unflatten(0, (-1, pooled)).mean(1, True)
        expected = turned(normed(means, rule.key_norm, rule.key_bias), rule.rotary, torch.arange(len(means)) * pooled)
        assert_near(cache[table.tolist(), 0, 0].flatten(0, 1)[pooled - 1 : length : pooled], expected[:, 0])


def test_index_keys_in_fp8_are_the_plain_ones_rounded_to_the_nearest_code(kernels):
    shapes = [make_shape("mla", "float32", 8, 1, each) for each in ("plain", "fp8")]
    sequences = Sequences(shapes[0], kernels, [BLOCK], DEVICE)
    metadata, heads = sequences.advance([BLOCK]), sequences.random(BLOCK, 2, INDEX_HEAD)
    norm, rows = Norm(torch.logspace(3, -4, INDEX_HEAD, device=DEVICE), 1e-5), []  # down to subnormal codes
    for shape in shapes:
        rule, cache = IndexRule(shape.index, rotary_table(False), norm), index_cache(shape, sequences)
        kernels.write_index(heads[:, :1], heads[:, 1], cache, metadata, rule)
        rows.append(cache[sequences.tables[0, 0]].flatten())
    codes, scales = rows[1][: BLOCK * INDEX_HEAD].view(torch.float8_e4m3fn), rows[1][-4 * BLOCK :].view(torch.float32)
    assert torch.equal(codes.float(), (rows[0] / scales.repeat_interleave(INDEX_HEAD)).to(codes.dtype).float())
    assert codes.float().view(BLOCK, -1).abs().amax(1).tolist() == [448] * BLOCK


def seen_by(q, weights, keys, position, index):
    """The positions that one query attends to."""
    groups = keys[index.pooled - 1 : position + 1 : index.pooled].double()
    scores = ((groups @ q.double().T).relu() * (1 if weights is None else weights)).sum(1).tolist()
    best = sorted(range(len(scores)), key=lambda group: -scores[group])[: index.budget // index.pooled]
    picked = [group * index.pooled + member for group in best for member in range(index.pooled)]
    return picked + list(range(len(scores) * index.pooled, position + 1))


def whole_numbers(sequences, *shape):
    """Their scores are exact in any order of summation, and many of them tie."""
    return torch.randint(-2, 3, shape, device=DEVICE).to(sequences.dtype)


CASES = [("gqa", 4, DTYPES[1], "plain"), ("mla", 1, DTYPES[0], "plain")]
CASES += [pytest.param(*case, "fp8", marks=pytest.mark.slow) for case in (("gqa", 3, DTYPES[0]), ("mla", 1, DTYPES[1]))]


@pytest.mark.parametrize(("kind", "pooled", "dtype", "kv_format"), CASES)
def test_each_query_attends_to_its_best_groups_and_to_the_tokens_after_them(kernels, kind, pooled, dtype, kv_format):
    shape, is_padded = make_shape(kind, dtype, 6 * pooled, pooled, kv_format), kernels is not reference
    lengths = [3, 45 * pooled, 6 * pooled, 70]
    sequences, layout = Sequences(shape, kernels, [each + 8 for each in lengths], DEVICE), shape.layout
    cache, kernels = index_cache(shape, sequences), in_format(kernels, kv_format)
    keys = [whole_numbers(sequences, each + 8, INDEX_HEAD) for each in lengths]
    keys[3][:] = keys[3][0]  # all its scores tie
    entries = [whole_numbers(sequences, each + 8, *layout.block_shape[1:3], layout.head_dim) for each in lengths]
    for request, table in enumerate(sequences.tables):
        positions = torch.arange(len(keys[request]), device=DEVICE)
        blocks = torch.from_numpy(table).to(DEVICE)[positions // BLOCK].long()
        stored, scales = indexer.views(cache, shape.index)
        if scales is None:
            stored[blocks, positions % BLOCK] = keys[request]
        else:
            scales[blocks, positions % BLOCK] = scale = 2.0 ** (positions % 3)
            stored[blocks, positions % BLOCK] = (
                (keys[request] / scale[:, None]).to(torch.float8_e4m3fn).view(torch.uint8)
            )
        if kv_format == "plain":
            sequences.cache[blocks, :, :, positions % BLOCK] = entries[request]
        else:
            codes, scales = fp8.views(sequences.cache, layout)
            codes[blocks, :, positions % BLOCK] = entries[request].flatten(2).to(torch.float8_e4m3fn).view(torch.uint8)
            scales[blocks, :, positions % BLOCK] = 1
    sequences.lengths += lengths
    for counts in ([1, 1, 1, 1], [1, 3, 5, 2]):
        size = sum(counts) + 2 * is_padded
        metadata, index_q = sequences.advance(counts, size), whole_numbers(sequences, size, INDEX_HEADS, INDEX_HEAD)
        weights = whole_numbers(sequences, size, INDEX_HEADS) if kind == "mla" else None
        kernels.pick_keys(index_q, weights, cache, metadata, shape.index)
        q, q_rotary, up = (sequences.random(*s) for s in ((size, 4, HEAD), (size, 4, ROTARY), (4, HEAD + 16, 32)))
        if kind == "gqa":
            out = kernels.attend_picked(q, sequences.cache, metadata, 0.05)
        else:
            out = kernels.attend_picked_latent(q, q_rotary, up.mul_(0.2), sequences.cache, metadata, 0.05)
        for token, (request, position) in enumerate(zip(*sequences.spans.token_coordinates, strict=True)):
            seen = seen_by(
                index_q[token], None if weights is None else weights[token], keys[request], position, shape.index
            )
            own, query = entries[request][seen].double(), q[token].double()
            if kind == "gqa":
                k, v = own.repeat_interleave(2, dim=1).unbind(2)
            else:
                k, v = torch.einsum("tl,hdl->thd", own[:, 0, 0, :32], up.double()).split([HEAD, 16], dim=2)
                k, query = (
                    torch.cat([k, own[:, 0, :, 32:].expand(-1, 4, -1)], 2),
                    torch.cat([query, q_rotary[token]], 1),
                )
            attention = (torch.einsum("thd,hd->th", k, query) * 0.05).softmax(0)
            assert_near(out[token][None], torch.einsum("th,thd->hd", attention, v)[None])


@pytest.mark.parametrize("has_fp8", [True, False])
def test_fp8_keys_pick_what_their_values_do_for_queries_of_any_scale(monkeypatch, has_fp8):
    kernels, shape = triton_kernels(), make_shape("mla", DTYPES[0], 9, 1, "fp8")
    from disagg.kernels.gpu.hardware import hardware

    card = replace(hardware(DEVICE), capability=(8, 9) if has_fp8 else (8, 0))
    monkeypatch.setattr("disagg.kernels.gpu.sparse.pick.hardware", lambda device: card)
    if not ON_GPU:
        monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert_as_a_gpu_does)
    torch.manual_seed(0)
    sequences = Sequences(shape, kernels, [10 * BLOCK], DEVICE)
    cache, table = index_cache(shape, sequences), sequences.tables[0].tolist()[:10]
    (stored, scales), codes = indexer.views(cache, shape.index), torch.randn(10, BLOCK, INDEX_HEAD, device=DEVICE)
    stored[table], scales[table] = codes.to(torch.float8_e4m3fn).view(torch.uint8), 0.5 + torch.rand_like(codes[..., 0])
    keys = (stored[table].view(torch.float8_e4m3fn).float() * scales[table][..., None]).flatten(0, 1)
    sizes = torch.tensor([2.0**-12, 1, 2.0**12], device=DEVICE)  # the first and the last are beyond FP8's range
    unit = sequences.random(4, INDEX_HEADS, INDEX_HEAD)
    q, weights = (unit * sizes[:, None]).to(unit.dtype), (1 / sizes).repeat(4, 1).to(unit.dtype)
    sequences.lengths += 10 * BLOCK - 4
    kernels.pick_keys(q, weights, cache, metadata := sequences.advance([4]), shape.index)
    rounded = (unit * 32).to(torch.float8_e4m3fn).float() if has_fp8 else unit
    for token, picks in enumerate(metadata.plan.picks[:4, :9].tolist()):
        best = seen_by(rounded[token], None, keys, 10 * BLOCK - 4 + token, shape.index)
        assert sorted(picks) == sorted(table[each // BLOCK] * 2 * BLOCK + each % BLOCK for each in best)


ROWS = {
    "noise": lambda n: torch.randn(n),
    "rising": lambda n: torch.arange(n) - 100.0,
    "all in a few lanes": lambda n: torch.rand(n) + 9 * (torch.arange(n) % 32 < 3),
    "mostly zeros of both signs": lambda n: torch.randn(n) * (torch.rand(n) < 0.01),
    "extreme": lambda n: torch.randn(n).sign() * 10 ** (80 * torch.rand(n) - 40),
}


@pytest.mark.parametrize("name", ROWS)
def test_the_best_scores_are_found_exactly_however_they_lie(name):
    kernels, shape, lengths = triton_kernels(), make_shape("mla", "float32", 7, 1), [8, 32, 33, 300]
    from disagg.kernels.gpu.sparse.top_k import pick_best

    torch.manual_seed(0)
    sequences = Sequences(shape, kernels, lengths, DEVICE)
    sequences.lengths += [each - 1 for each in lengths]
    metadata, scores = sequences.advance([1] * 4), torch.stack([ROWS[name](336) for _ in lengths]).to(DEVICE)
    pick_best(scores.clone(), slice(0, 4), metadata, shape.index)
    for row, picks, table, length in zip(scores, metadata.plan.picks[:4], sequences.tables, lengths, strict=True):
        best = row[:length].argsort(descending=True, stable=True)[:7].tolist()
        assert sorted(picks[:7].tolist()) == sorted(table[each // BLOCK] * 2 * BLOCK + each % BLOCK for each in best)


@pytest.mark.parametrize("share", [0.02, 0.5, 1])
def test_a_row_with_nan_still_picks_distinct_tokens_of_its_own(share):
    kernels, shape, lengths = triton_kernels(), make_shape("mla", "float32", 7, 1), [20, 300]
    from disagg.kernels.gpu.sparse.top_k import pick_best

    torch.manual_seed(0)
    sequences = Sequences(shape, kernels, lengths, DEVICE)
    sequences.lengths += [each - 1 for each in lengths]
    metadata, scores = sequences.advance([1] * 2), torch.randn(2, 304, device=DEVICE)
    metadata.plan.picks.fill_(-1)
    pick_best(scores.masked_fill(torch.rand_like(scores) < share, torch.nan), slice(0, 2), metadata, shape.index)
    for picks, table, length in zip(metadata.plan.picks, sequences.tables, lengths, strict=False):
        own = {table[each // BLOCK] * 2 * BLOCK + each % BLOCK for each in range(length)}
        assert len(set(picks[:7].tolist()) & own) == 7


@pytest.mark.slow
def test_a_step_with_too_many_scores_is_picked_for_in_parts(monkeypatch):
    kernels, shape, picks = triton_kernels(), make_shape("mla", "float32", 60, 1), []
    sequences = Sequences(shape, kernels, [70], DEVICE)
    cache, metadata = index_cache(shape, sequences).normal_(), sequences.advance([70])
    q = sequences.random(70, INDEX_HEADS, INDEX_HEAD)
    for most in (2**28, 1):
        monkeypatch.setattr("disagg.kernels.gpu.sparse.pick._MOST_SCORES", most)
        kernels.pick_keys(q, q[..., 0].contiguous(), cache, metadata, shape.index)
        picks.append(metadata.plan.picks.clone())
        metadata.plan.picks.zero_()
    assert torch.equal(*picks)


def test_a_ring_gives_earlier_rows_over_chunks_saved_states_and_rejected_drafts(kernels):
    layout = KVLayout(kind="state", layers=1, heads=1, head_dim=1, dtype="float32", block_size=1)
    planner, ring = (
        StatePlanner(StateShape(layout, 1, 1, 1), 2, 128, 4, 8, DEVICE),
        torch.full((3, 2, 9, 70), torch.nan),
    )
    ring, rows = ring.to(DEVICE), torch.zeros(6 + 90, 2, 70, device=DEVICE)
    # Each step's start, tokens, and states to read and to write. The last two go back to earlier positions.
    for start, count, read, write in [
        (0, 2, -1, 0),
        (2, 70, 0, 0),
        (72, 1, 0, 1),
        (73, 4, 1, 1),
        (74, 1, 1, 1),
        (72, 3, 0, 2),
    ]:
        x = rows[6 + start : 6 + start + count].normal_()
        plan = planner.plan(np.array([[0, count, count, read, write]]), int(count < 5), np.zeros((0, 5), int))
        out, positions = x.new_empty(count, 2, 2, 70), torch.arange(start, start + count, device=DEVICE).int()
        kernels.look_back(x, ring, positions, plan.decodes or plan.prefills, 3, out)
        assert torch.equal(out, torch.stack([rows[start + 3 :][:count], rows[start:][:count]], dim=1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_rows_are_looked_up_in_host_memory_and_those_of_other_ranks_are_zero(kernels, dtype):
    table = torch.randn(9, 20).to(dtype)
    table = table.pin_memory() if DEVICE.type == "cuda" else table
    found = kernels.look_up(table, torch.tensor([[8, -1], [9, 0]], device=DEVICE), torch.float32).cpu()
    assert torch.equal(found.flatten(0, 1), table.float()[[8, 0, 0, 0]] * torch.tensor([1, 0, 0, 1])[:, None])
