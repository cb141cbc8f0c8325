"""The loads that rest on the Hopper kernels, for comparing Triton releases: `python -m benchmarks.hopper`."""

import gc

import torch

from benchmarks.loads import Load, start, step_seconds
from benchmarks.measure import print_header, print_row, seconds_in_turn
from benchmarks.shapes import FP8_BLOCKS
from disagg.kernels.gpu import ops as gpu
from disagg.kernels.gpu.attention.mla import decode_latent
from disagg.kernels.interface import AttentionShape
from disagg.kernels.selection import kernel_set
from disagg.protocol.layout import KVLayout
from tests.support.attention import PagedStep

LATENT = KVLayout(kind="mla", layers=8, heads=1, head_dim=576, rope_head_dim=64, dtype="bfloat16", block_size=16)


def prefill_ms(quantization: dict[str, object] | None) -> float:
    engine = start("llama-8b", quantization, max_model_len=16384, max_num_seqs=2, num_kv_blocks=4096)
    return 1e3 * min(step_seconds(engine, Load(chunk=8192)) for _ in range(2))


def mla_decode_ms(heads: int) -> float:
    """Of one layer. Each call reads another layer, so that none finds its KV in the L2 cache."""
    step = PagedStep(AttentionShape(LATENT, heads), [(4095, 1)] * 64, "cuda")
    caches, metadata = [cache.normal_() for cache in step.storage.layers], step.metadata(gpu)
    queries = step.random(64, heads, LATENT.latent_dim), step.random(64, heads, LATENT.rope_head_dim)
    (seconds,) = seconds_in_turn([lambda: [decode_latent(*queries, cache, metadata, 576**-0.5) for cache in caches]])
    return 1e3 * seconds / len(caches)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()} runs {kernel_set(torch.device('cuda', 0))[0]}")
    print_header("Load", "ms")
    for heads in (16, 128):
        print_row(f"MLA decode 64 x 4k, {heads} heads, one layer", f"{mla_decode_ms(heads):.4f}")
    for name, config in {"bfloat16": None, "FP8 in blocks": FP8_BLOCKS}.items():
        gc.collect()
        print_row(f"Llama-8B's 8k prefill, {name}", f"{prefill_ms(config):.1f}")
