"""Attention that splits a long context, or reads a shared prefix once, gives what the reference gives with neither."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from disagg.kernels import reference
from disagg.kernels.interface import AttentionShape, Spans
from disagg.kernels.selection import in_format
from disagg.protocol.layout import KVLayout
from tests.kv.test_quantized_kernels import convert_as_a_gpu_does
from tests.support.attention import Sequences
from tests.support.devices import DEVICE, DTYPES, ON_GPU, assert_near, triton_kernels

FORMATS = ["plain", "fp8", "kvarn4"]
# query heads, KV heads, head_dim
SHAPES = [(2, 1, 64)] + [(32, 8, 128), (16, 2, 256), (14, 2, 128)] * ON_GPU
CASES = [(kv_format, shape) for kv_format in FORMATS for shape in SHAPES]
CASES += [(kv_format, (16, 2, 512)) for kv_format in ("plain", "fp8")] * ON_GPU
SCALE = 8 if ON_GPU else 1  # of the contexts


def shape_of(heads, kv_heads, head_dim, kv_format="plain"):
    size = 128 if kv_format == "kvarn4" else 16
    layout = KVLayout(
        kind="gqa", layers=2, heads=kv_heads, head_dim=head_dim, dtype=DTYPES[1], format=kv_format, block_size=size
    )
    return AttentionShape(layout, heads)


class Pool(Sequences):
    """Its contexts are written by the reference kernels, and one step is then run by both."""

    def __init__(self, shape, lengths, monkeypatch):
        self.shape, self.kernels = shape, in_format(triton_kernels(), shape.layout.format)
        self.reference = in_format(reference, shape.layout.format)
        if not ON_GPU:
            monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert_as_a_gpu_does)
        torch.manual_seed(0)
        super().__init__(shape, self.reference, lengths, DEVICE)

    def qkv(self, tokens):
        return self.random(tokens, self.shape.query_heads + 2 * self.layout.heads, self.layout.head_dim)

    def attend(self, kernels, qkv, metadata):
        return kernels.attend(kernels.write_kv(qkv, self.cache, metadata), self.cache, metadata, 0.2)

    def grow(self, index, length):
        while (count := min(length - self.lengths[index], 1024)) > 0:
            self.attend(self.reference, self.qkv(count), self.advance(count * (np.arange(len(self.lengths)) == index)))

    def fork(self, source, index, length):
        """Give a sequence another's blocks, as a prefix hit does. Only kvarn4's four last-tile blocks stay its own."""
        columns = slice(4 if self.layout.format == "kvarn4" else 0, self.layout.table_length(length))
        self.tables[index, columns], self.lengths[index] = self.tables[source, columns], length

    def check_step(self, counts):
        """Return the step's spans and its plan."""
        metadata, qkv, before = self.advance(counts), self.qkv(sum(counts)), self.cache.clone()
        planner = self.kernels.planner(self.shape, len(counts), 1024, DEVICE)
        spans = replace(self.spans, shared_prefixes=planner.find_shared_prefixes(self.spans))
        expected = self.attend(self.reference, qkv, metadata)
        self.cache.copy_(before)
        plan = planner.plan(spans)
        assert_near(self.attend(self.kernels, qkv, replace(metadata, plan=plan)), expected)
        return spans, getattr(plan, "attention", plan)


@pytest.mark.parametrize(("kv_format", "shape"), CASES, ids=str)
def test_a_few_tokens_over_a_long_context_split_it(kv_format, shape, monkeypatch):
    contexts, counts = [1400 * SCALE + 3, 50, 1270, 0], [20, 1, 3 + 97 * ON_GPU, 5]
    pool = Pool(shape_of(*shape, kv_format), np.add(contexts, counts), monkeypatch)
    for index, length in enumerate(contexts):
        pool.grow(index, length)
    _, plan = pool.check_step(counts)
    assert plan.prefills.merges[0, 0] >= counts[0]


@pytest.mark.parametrize(("kv_format", "shape"), CASES, ids=str)
def test_decodes_read_the_prefixes_that_they_share_once(kv_format, shape, monkeypatch):
    """Sixteen share a system prompt, and every other one of them also shares a conversation. Two share nothing."""
    monkeypatch.setattr("disagg.kernels.gpu.attention.shared_prefixes._MIN_SAVED_BYTES", 0)
    system, conversation = 256 * SCALE + 128, 512 * SCALE + 128
    pool = Pool(shape_of(*shape, kv_format), [conversation + 40] * 18, monkeypatch)
    pool.grow(0, conversation)
    for index in range(1, 16):
        pool.fork(0, index, system if index % 2 else conversation)
        pool.grow(index, pool.lengths[index] + index)
    pool.grow(16, 300)
    spans, _ = pool.check_step([1] * 17 + [9])
    assert [(sorted(prefix.spans), *prefix[1:]) for prefix in spans.shared_prefixes] == [
        (list(range(16)), 0, system - 128),
        (list(range(0, 16, 2)), system - 128, conversation - 128),
    ]


def plan_on_an_h100(monkeypatch, shape, contexts, counts, tables=None):
    """Only the plan is made, so this needs no GPU."""
    gpu = triton_kernels()
    from disagg.kernels.gpu import hardware

    monkeypatch.setattr(hardware, "STAND_IN", hardware.Hardware((9, 0), 132, 227 * 1024))
    monkeypatch.setattr(hardware, "hardware", hardware.hardware.__wrapped__)
    for module in ("tiles", "attention.plan", "attention.prefill_plan"):
        monkeypatch.setattr(f"disagg.kernels.gpu.{module}.hardware", hardware.hardware)
    if tables is None:
        tables = np.arange(len(counts) * 8192, dtype=np.int32).reshape(len(counts), -1)
    spans = Spans(np.arange(len(counts)), np.array(contexts), np.array(counts), tables)
    planner = gpu.planner(shape, 256, 8192, torch.device("cpu"))
    spans = replace(spans, shared_prefixes=planner.find_shared_prefixes(spans))
    return spans, planner.plan(spans)


@pytest.mark.parametrize("shape", [(32, 8, 128), (32, 4, 128), (16, 2, 256), (28, 4, 128), (32, 32, 128)], ids=str)
@pytest.mark.parametrize("count", [2, 16, 100, 256, 720, 1100, 2048, 8192])
def test_new_tokens_over_100k_keep_an_h100_busy(monkeypatch, shape, count):
    _, plan = plan_on_an_h100(monkeypatch, shape_of(*shape), [100_000], [count])
    tiles = plan.prefills.tiles[1 : 1 + plan.prefills.tiles[0, 0]].numpy()
    work = np.repeat(tiles[:, 5] - tiles[:, 4], shape[1])
    waves = np.pad(work, (0, -len(work) % 132)).reshape(-1, 132)
    loads = waves[::2].sum(axis=0) + waves[1::2, ::-1].sum(axis=0)
    assert loads.mean() >= 0.85 * loads.max()


@pytest.mark.parametrize("seed", range(20))
def test_any_step_reads_each_key_once_for_each_query_and_gives_each_partial_one_writer(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    decodes, prompts = rng.integers(0, 250), rng.integers(1, 6)
    counts = [1] * decodes + rng.integers(2, rng.choice([30, 1500]), prompts).tolist()
    contexts = rng.integers(0, rng.choice([3000, 100_000]), len(counts))
    tables = np.arange(len(counts) * 8192, dtype=np.int32).reshape(len(counts), -1)
    for index in range(1, decodes):
        source = rng.integers(min(index, 5))
        shared = min(contexts[index], contexts[source]) // 16 // rng.choice([1, 2])
        tables[index, :shared] = tables[source, :shared]
    spans, plan = plan_on_an_h100(monkeypatch, shape_of(32, 8, 128), contexts, counts, tables)
    reads, queries = [[] for _ in range(spans.tokens)], plan.prefills.queries.tolist()
    for first, count, position, request, low, high, split in plan.prefills.tiles[
        1 : 1 + plan.prefills.tiles[0, 0]
    ].tolist():
        for row, (token, partial) in enumerate(queries[first : first + count]):
            reads[token].append((low, min(high, position + row + 1), -1 if split < 0 else partial + split))
            assert token >= decodes or tables[token, high // 16 - 1] == tables[request, high // 16 - 1]
    schedule = plan.decodes[0]
    for token, _, low, high, partial in schedule.segments[: schedule.partitions[-1]].tolist():
        reads[token].append((low, high, partial))
    merges = {
        m[0]: m[1:] for each in (schedule, plan.prefills) for m in each.merges[1 : 1 + each.merges[0, 0]].tolist()
    }
    for token, (own, position) in enumerate(zip(reads, spans.token_coordinates[1], strict=True)):
        lows, highs, partials = zip(*sorted(own), strict=True)
        assert lows[0] == 0 and max(highs) == position + 1
        assert all(low == high or high == position + 1 < low for low, high in zip(lows[1:], highs, strict=False))
        first, count = merges.get(token, (-1, 1))
        assert sorted(partials) == list(range(first, first + count))
    written = [partial for own in reads for *_, partial in own if partial >= 0]
    assert len(set(written)) == len(written) and max(written, default=0) < len(plan.partials)
