"""kvarn4 for MLA. The pool's bytes are read here as docs/kv-cache.md describes them."""

import numpy as np
import pytest
import torch

from disagg import LLM, SamplingParams
from disagg.kernels import reference
from disagg.kernels.interface import AttentionShape, Norm
from disagg.kernels.selection import in_format
from disagg.protocol.layout import KVLayout
from tests.support.attention import Sequences
from tests.support.checkpoints import random_prompt, reference_logprobs
from tests.support.devices import DEVICE, DTYPES, ON_GPU, assert_near, triton_kernels
from tests.support.fleet import Undisturbed
from tests.support.workers_live import ids, start_workers

# Tokens of two sequences in each step: blocks end inside prompts, in decodes, and among a few drafts.
STEPS = [(127, 255), (1, 1), (1, 3), (250, 1), (6, 0), (1, 1), (70, 130)]


def make_layout(latent, rotary, dtype="bfloat16", kv_format="kvarn4"):
    sizes = {"head_dim": latent + rotary, "rope_head_dim": rotary, "block_size": 128}
    return KVLayout(kind="mla", layers=2, heads=1, dtype=dtype, format=kv_format, **sizes)


def read_tile(pool, request_index, tile):
    """[token, entry], with the latent rotated back"""
    (latent, rotary), row = pool.layout.halves, pool.cache[pool.tables[request_index, 7 + tile], 0].cpu()
    codes = row[: 64 * latent].view(-1, 64, min(latent, 128))
    keys, factors, scales = (
        row[64 * latent :].view(torch.float16).double().split([128 * rotary, 2 * latent, 128 * len(codes)])
    )
    step, offset = factors.view(len(codes), 2, 1, -1).unbind(1)
    groups = (torch.cat([codes % 16, codes // 16], dim=1) * step + offset) * scales.view(-1, 128, 1)
    signs = torch.tensor([[(-1.0) ** (a & b).bit_count() for a in range(latent)] for b in range(latent)]).double()
    hadamard = signs / {32: 8, 256: 16, 512: 32}[latent]
    return torch.cat([torch.cat(list(groups), dim=1) @ hadamard.inverse(), keys.view(128, rotary)], dim=1)


@pytest.mark.parametrize(
    ("is_triton", "latent", "dtype"),
    [
        (False, 256, "float32"),
        pytest.param(True, 512 if ON_GPU else 256, DTYPES[1], marks=() if ON_GPU else pytest.mark.slow),
        pytest.param(True, 32, "float32", marks=() if ON_GPU else pytest.mark.slow),
    ],
)
def test_a_query_sees_the_sink_its_own_tile_and_all_rotary_keys_in_16_bits(is_triton, latent, dtype, monkeypatch):
    kernels, rotary = in_format(triton_kernels() if is_triton else reference, "kvarn4"), 64 if latent == 512 else 8
    layout = make_layout(latent, rotary, dtype)
    if is_triton:  # so that contexts take several chunks
        monkeypatch.setattr("disagg.kernels.gpu.attention.mla_plan._EXPANDED_VECTORS", 512)
    torch.manual_seed(0)
    pool = Sequences(AttentionShape(layout, 2, qk_nope_head_dim=16), kernels, np.sum(STEPS, axis=0), DEVICE)
    up, norm = pool.random(2, 40, latent) * latent**-0.5, Norm(torch.ones_like(pool.random(latent)), 1e-6)
    prepared, given = kernels.prepare_up(up.clone()), torch.zeros(2, 512, latent + rotary).double()
    for counts in STEPS:
        metadata = pool.advance(counts, size := sum(counts) + 5 * is_triton)
        q, kv = pool.random(size, 2, 16 + rotary), pool.random(size, latent + rotary)
        q_rotary = kernels.write_latent(q[..., 16:], kv, pool.cache, metadata, None, norm)
        out = kernels.attend_latent(q[..., :16], q_rotary, prepared, pool.cache, metadata, 0.2).cpu()
        q, kv, spans = q.double().cpu(), kv.double().cpu()[: sum(counts)], pool.spans
        given[spans.token_coordinates] = torch.cat([torch.rms_norm(kv[:, :latent], [latent]), kv[:, latent:]], dim=1)
        for request, start, count, first in zip(
            spans.request_indices, spans.starts, spans.counts, spans.offsets, strict=True
        ):
            exact = given[request]
            stored = torch.cat([exact[:128], *(read_tile(pool, request, t) for t in range(1, (start + count) // 128))])
            assert (stored - exact[: len(stored)]).norm() < 0.11 * stored.norm()
            expected = []
            for position in range(start, start + count):
                entries = torch.cat([stored[: position // 128 * 128], exact[position // 128 * 128 : position + 1]])
                query, (key_up, value_up) = q[first + position - start], up.double().cpu().split([16, 24], dim=1)
                absorbed = torch.cat([torch.einsum("hk,hkl->hl", query[:, :16], key_up), query[:, 16:]], dim=1)
                latents = (absorbed @ entries.T * 0.2).softmax(dim=1) @ entries[:, :latent]
                expected.append(torch.einsum("hl,hvl->hv", latents, value_up))
            assert_near(
                out[first : first + count].to(torch.float16 if dtype == "float32" else out.dtype), torch.stack(expected)
            )
    assert (pool.storage.layers[0] == 255).all()


def test_it_holds_2_8_times_the_tokens_at_deepseeks_widths():
    assert make_layout(512, 64, kv_format="plain").block_bytes / make_layout(512, 64).block_bytes > 2.8


@pytest.mark.parametrize("name", ["deepseek_v3", pytest.param("kimi_linear", marks=pytest.mark.slow)])
def test_logprobs_stay_near_transformers(checkpoints, name):
    llm, prompt = LLM(checkpoints(name), dtype="float32", kv_cache_dtype="kvarn4", num_kv_blocks=32), random_prompt(500)
    params = SamplingParams(temperature=0, max_tokens=30, logprobs=0, ignore_eos=True)
    (output,) = llm.generate([prompt], params, use_tqdm=False)[0].outputs
    ours = torch.tensor([top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)])
    errors = ours - reference_logprobs(checkpoints(name), prompt, output.token_ids)[range(30), output.token_ids]
    assert 1e-4 < errors.abs().median() < 0.1  # each latent is off by about a tenth


@pytest.mark.slow
def test_replies_are_unchanged_by_chunks_a_hand_off_between_degrees_a_hit_and_drafts(drafters):
    source, prompt = drafters("mtp")[0], random_prompt(500)
    flags = "--kv-cache-dtype", "kvarn4", "--num-kv-blocks", 48, "--max-num-batched-tokens", 100
    flags += "--speculative-config", '{"method": "mtp", "adaptive": false}'
    params = {"max_tokens": 20}
    roles = {"prefill": ("prefill", source), "decode": ("decode", source, "--tensor-parallel-size", 2)}
    with start_workers(roles, "--device", "cpu", *flags, env={"OMP_NUM_THREADS": "1"}) as workers:
        prefill, decode = workers.values()
        expected = Undisturbed(source, kv_cache_dtype="kvarn4")(prompt, **params)
        for cached in (0, 256):
            tokens = decode.generate(prompt, prefill.peer, "same", **params)
            assert ids(tokens) == expected and tokens[0].origin.prefill_worker
            assert tokens[0].origin.cached_tokens == cached
