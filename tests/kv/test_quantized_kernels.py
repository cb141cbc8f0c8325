"""Quantised KV. The pool's bytes are read here as docs/kv-cache.md describes them, and not by the kernels' own code."""

import numpy as np
import pytest
import torch

from disagg.kernels import reference
from disagg.kernels.interface import AttentionShape, Norm, Rotary
from disagg.kernels.reference.kvarn4 import quantize
from disagg.kernels.selection import in_format
from disagg.protocol.layout import KVLayout
from tests.support.absent_gpu import built_for_an_h100
from tests.support.attention import Sequences
from tests.support.devices import DEVICE, DTYPES, ON_GPU, assert_near, slow_if_interpreted, triton_kernels

# Tokens of two sequences in each step: blocks end inside prompts, in decodes, and among a few drafts.
STEPS = {
    "fp8": [(15, 70), (1, 1), (1, 20), (5, 2)],
    "kvarn4": [(127, 255), (1, 1), (1, 3), (250, 1), (6, 0), (1, 1), (5, 4)],
}
# query heads, key heads, width, window
SHAPES = [(2, 1, 64, 0), (2, 2, 128, 150)] + [(32, 8, 128, 0), (4, 2, 256, 0), (6, 2, 64, 0)] * ON_GPU


@pytest.fixture(params=["reference", "triton"])
def kernels(request, monkeypatch):
    if request.param == "reference":
        return reference
    gpu = triton_kernels()
    if not ON_GPU:  # the interpreter rounds to 8 bits wrongly where that carries into the exponent
        monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert_as_a_gpu_does)
    return gpu


def convert_as_a_gpu_does(data, source, target, rounding):
    tensor = torch.from_numpy(np.array(data))
    if source.is_fp8e4nv():
        return tensor.view(torch.float8_e4m3fn).half().numpy()
    return tensor.to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def hadamard(width):
    """With the scale by which keys and values are stored."""
    signs = [[(-1.0) ** (a & b).bit_count() for a in range(width)] for b in range(width)]
    return torch.tensor(signs, dtype=torch.float64) / {64: 8, 128: 16, 256: 16}[width]


def read_fp8(pool, request_index, length):
    """[token, head, both halves]"""
    size, halves = pool.layout.block_size, pool.layout.halves
    rows = pool.cache[torch.from_numpy(pool.tables[request_index])].cpu()
    codes = rows[..., : size * sum(halves)].view(torch.float8_e4m3fn).double().unflatten(-1, (size, -1))
    scales = rows[..., -4 * size :].view(torch.float16).double().unflatten(-1, (size, 2))
    return (codes * scales.repeat_interleave(torch.tensor(halves), dim=-1)).transpose(1, 2).flatten(0, 1)[:length]


def read_tile(pool, request_index, tile):
    """[token, head, both halves], rotated back"""
    width, row = pool.layout.head_dim, pool.cache[pool.tables[request_index, 7 + tile]].cpu()
    codes = row[:, : 128 * width].unflatten(1, (2, 64, width))
    k, v = torch.cat([codes % 16, codes // 16], dim=2).double().unbind(1)
    numbers = row[:, 128 * width :].view(torch.float16).double().split([width] * 3 + [128] * 3, dim=1)
    k = (k * numbers[0][:, None] + numbers[1][:, None]) * numbers[5][..., None]
    v = (v * numbers[3][..., None] + numbers[4][..., None]) * numbers[2][:, None]
    return (torch.stack([k, v], dim=2) @ hadamard(width).inverse()).flatten(2).transpose(0, 1)


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def attention(q, position, entries, window, sinks=None, soft_cap=0.0):
    k, v = entries[max(position + 1 - (window or 10**6), 0) : position + 1].chunk(2, dim=-1)
    scores = q.unflatten(0, (k.shape[1], -1)) @ k.permute(1, 2, 0) * 0.1
    scores = (scores / soft_cap).tanh() * soft_cap if soft_cap else scores
    if sinks is not None:
        scores = torch.cat([scores, sinks.cpu().view(*scores.shape[:2], 1)], dim=2)
    return (scores.softmax(dim=-1)[..., : len(k)] @ v.transpose(0, 1)).flatten(0, 1)


def run_gqa(kernels, kv_format, shape, dtype, **options):
    """Yields each span of each step: the pool, its request index, start, queries and results, and its entries."""
    heads, kv_heads, width, window = shape
    size = 128 if kv_format == "kvarn4" else 16
    layout = KVLayout(
        kind="gqa", layers=2, heads=kv_heads, head_dim=width, dtype=dtype, format=kv_format, block_size=size
    )
    own, history = in_format(kernels, kv_format), [torch.empty(0, kv_heads, 2 * width).double()] * 2
    pool = Sequences(
        AttentionShape(layout, heads, frozenset({window}), 6), own, np.sum(STEPS[kv_format], axis=0), DEVICE
    )
    torch.manual_seed(0)
    for counts in STEPS[kv_format]:
        padded = sum(counts) + 5 if kernels is not reference else None
        metadata = pool.advance(counts, padded)
        qkv = pool.random(padded or sum(counts), heads + 2 * kv_heads, width)
        out = own.attend(own.write_kv(qkv, pool.cache, metadata), pool.cache, metadata, 0.1, window, **options).cpu()
        q, k, v = qkv.double().cpu().split([heads, kv_heads, kv_heads], dim=1)
        for request_index, start, count, first in zip(
            pool.spans.request_indices, pool.spans.starts, pool.spans.counts, pool.spans.offsets, strict=True
        ):
            rows = slice(first, first + count)
            history[request_index] = torch.cat([history[request_index], torch.cat([k[rows], v[rows]], dim=-1)])
            yield pool, request_index, start, q[rows], out[rows], history[request_index]
    assert (pool.storage.layers[0] == 255).all()


@pytest.mark.parametrize(
    ("shape", "dtype"), [*zip(SHAPES, DTYPES + DTYPES[1:] * 3, strict=False), ((6, 2, 80, 17), DTYPES[1])], ids=str
)
def test_fp8_attends_to_what_it_stored_which_is_near_what_it_was_given(kernels, shape, dtype):
    for pool, request_index, start, q, out, given in run_gqa(kernels, "fp8", shape, dtype):
        stored = read_fp8(pool, request_index, len(given))
        assert error(stored, given) < 0.04
        assert_near(out, torch.stack([attention(q[i], start + i, stored, shape[3]) for i in range(len(q))]))


@pytest.mark.parametrize(
    ("width", "window", "soft_cap"), [pytest.param(512, 0, 0.0, marks=slow_if_interpreted), (64, 40, 1.5)]
)
def test_fp8_attention_has_sinks_soft_capping_and_wide_heads(kernels, width, window, soft_cap):
    options = {"sinks": torch.linspace(-2, 6, 4, device=DEVICE), "soft_cap": soft_cap}
    for pool, request_index, start, q, out, given in run_gqa(
        kernels, "fp8", (4, 2, width, window), DTYPES[1], **options
    ):
        stored = read_fp8(pool, request_index, len(given))
        assert_near(out, torch.stack([attention(q[i], start + i, stored, window, **options) for i in range(len(q))]))


@pytest.mark.parametrize(
    ("shape", "dtype", "with_sinks"),
    [
        *zip(SHAPES, DTYPES + DTYPES[1:] * 3, [False] * 5, strict=False),
        *(pytest.param((4, 1, 64, window), DTYPES[1], True, marks=slow_if_interpreted) for window in (0, 150)),
    ],
    ids=str,
)
def test_a_kvarn4_query_sees_the_sink_and_its_own_tile_in_16_bits_and_the_rest_quantized(
    kernels, shape, dtype, with_sinks
):
    sinks = torch.linspace(-2, 6, shape[0], device=DEVICE) if with_sinks else None
    for pool, request_index, start, q, out, given in run_gqa(kernels, "kvarn4", shape, dtype, sinks=sinks):
        packed = torch.cat(
            [given[:128], *(read_tile(pool, request_index, tile) for tile in range(1, len(given) // 128))]
        )
        assert error(packed, given[: len(packed)]) < 0.11
        expected = []
        for position, query in enumerate(q, start):
            edge = position // 128 * 128
            expected.append(attention(query, position, torch.cat([packed[:edge], given[edge:]]), shape[3], sinks))
        assert_near(out.to(torch.float16 if dtype == "float32" else out.dtype), torch.stack(expected))


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_mla_attends_to_the_latents_that_it_stored(kernels, dtype):
    latent, rotary, heads = (512, 64, 16) if ON_GPU else (48, 8, 3)
    layout = KVLayout(
        kind="mla",
        layers=2,
        heads=1,
        head_dim=latent + rotary,
        rope_head_dim=rotary,
        dtype=dtype,
        format="fp8",
        block_size=5,
    )
    own, steps = in_format(kernels, "fp8"), [(40, 3), (1, 70), (1, 1)]
    pool = Sequences(AttentionShape(layout, heads), own, np.sum(steps, axis=0), DEVICE)
    up, norm = pool.random(heads, 32, latent) * latent**-0.5, Norm(torch.ones_like(pool.random(latent)), 1e-6)
    unturned = Rotary(torch.tensor([1.0, 0.0], device=DEVICE).repeat_interleave(rotary // 2).repeat(80, 1))
    for counts in steps:
        metadata, q, kv = (
            pool.advance(counts),
            pool.random(sum(counts), heads, 16 + rotary),
            pool.random(sum(counts), latent + rotary),
        )
        kv[:, latent:] *= 300
        q[..., 16:] /= 300
        turned = own.write_latent(q[..., 16:], kv, pool.cache, metadata, unturned, norm)
        out = own.attend_latent(q[..., :16], turned, up, pool.cache, metadata, 0.1).cpu()
        for request_index, start, count, first in zip(
            pool.spans.request_indices, pool.spans.starts, pool.spans.counts, pool.spans.offsets, strict=True
        ):
            latents, keys = read_fp8(pool, request_index, start + count).split([latent, rotary], dim=-1)
            given = kv[first : first + count].double().cpu()
            assert error(keys[start:, 0], given[:, latent:]) < 0.04
            assert error(latents[start:, 0], torch.rms_norm(given[:, :latent], [latent])) < 0.04
            k, v = torch.einsum("tl,hwl->thw", latents[:, 0], up.double().cpu()).chunk(2, dim=-1)
            entries = torch.cat([k, keys.expand(-1, heads, -1), v, 0 * keys.expand(-1, heads, -1)], dim=-1)
            expected = [attention(q[first + i].double().cpu(), start + i, entries, 0)[:, :16] for i in range(count)]
            assert_near(out[first : first + count], torch.stack(expected))


def test_kvarn4_quantization_copes_with_uneven_columns_and_with_tiles_that_do_not_vary():
    def restored(tile):
        codes, step, offset, scale = quantize(tile)
        return (codes * step.float()[:, None] + offset[:, None]) * scale

    torch.manual_seed(0)
    uneven = torch.randn(128, 128) * torch.logspace(-1, 1, 128)[:, None] * torch.logspace(-0.7, 0.7, 128)
    assert ((restored(uneven) - uneven).norm(dim=0) / uneven.norm(dim=0)).max() < 0.2
    means, varying = 20 * torch.randn(64, 1), torch.randn(64, 128)  # as a real model's keys have
    assert (restored(means + varying) - means - varying).norm() < 0.13 * varying.norm()
    for flat in (torch.zeros(128, 64), torch.randn(128, 1).expand(-1, 64), torch.randn(1, 64).expand(128, -1)):
        assert (restored(flat) - flat).norm() <= 0.1 * flat.norm()


def test_kvarn4_takes_the_stated_bytes():
    layout = KVLayout(kind="gqa", layers=1, heads=1, head_dim=128, dtype="bfloat16", format="kvarn4", block_size=128)
    assert round(layout.block_bytes / (2 * 128 * 128), 3) == 0.547


@pytest.mark.slow
def test_the_quantized_kv_kernels_build_for_an_h100_and_fit_its_shared_memory():
    assert {"_decode", "_prefill", "_quantize_tiles", "_store"} <= built_for_an_h100("quantized-kv")
