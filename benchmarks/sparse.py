"""Sparse attention and 4-bit latents, each beside its baseline: `python -m benchmarks.sparse [TABLE]`.

`--dry-run` goes through the same steps on a CPU, with the reference kernels. Its times are of small sizes, and
mean nothing. Its errors are measured at the full size.
"""

import argparse
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.loads import Load, sequence, step_seconds
from benchmarks.measure import print_header, print_row, seconds_in_turn
from benchmarks.shapes import FP8_BLOCKS, save_shape
from disagg.config.kv_formats import Format
from disagg.config.settings import EngineSettings
from disagg.engine.startup.build import start_engine
from disagg.kernels.interface import AttentionShape, Norm, Rotary
from disagg.kernels.selection import kernels_for
from disagg.kvcache.storage import KVStorage
from disagg.models.deepseek_v32 import Indexer
from disagg.models.layers.builder import Builder
from disagg.models.loader.weights import DummyWeights
from disagg.protocol.layout import KVLayout
from tests.support.attention import Sequences

V32 = SimpleNamespace(hidden_size=7168, q_lora_rank=1536, index_n_heads=64, index_head_dim=128)
LATENT, ROTARY, HEAD, SCALE = 512, 64, 128, 192**-0.5
SMALL_QWEN4 = {"num_hidden_layers": 4, "hidden_size": 256, "vocab_size": 1024, "num_experts": 8, "eos_token_id": 0}
SMALL_QWEN4 |= {"ngram_vocab_size_base": 1000, "indexer_budget": 256}


def seconds(works: list[Callable[[], object]], device: torch.device) -> list[float]:
    return seconds_in_turn(works) if device.type == "cuda" else [timeit.timeit(work, number=1) for work in works]


def latent_shape(heads: int, kv_format: Format = "plain") -> AttentionShape:
    layout = KVLayout(
        kind="mla", layers=1, heads=1, head_dim=LATENT + ROTARY, rope_head_dim=ROTARY, dtype="bfloat16",
        format=kv_format, block_size=128 if kv_format == "kvarn4" else 16,
    )  # fmt: skip
    return AttentionShape(layout, heads, qk_nope_head_dim=HEAD)


def one_layer(
    shape: AttentionShape, requests: int, context: int, count: int, device: torch.device
) -> Callable[[], object]:
    """Attention for `count` new tokens of each request. With an indexer, all of its work counts, projections too."""
    kernels, tokens, heads = kernels_for(device, shape.layout.format), requests * count, shape.query_heads
    pool = Sequences(shape, kernels, [context + count] * requests, device, tokens)
    pool.storage.scramble()
    pool.lengths += context
    metadata, up = pool.advance([count] * requests), pool.random(heads, 2 * HEAD, LATENT) * LATENT**-0.5
    q, q_rotary = pool.random(tokens, heads, HEAD), pool.random(tokens, heads, ROTARY)
    if shape.index is None:
        return lambda: kernels.attend_latent(q, q_rotary, up, pool.cache, metadata, SCALE)
    (keys := KVStorage(shape.index.layout, pool.tables.size, device)).scramble()
    build = Builder(DummyWeights(torch.bfloat16, device), kernels, "plain", 16, context + count)
    angles = torch.rand(context + count, ROTARY // 2, device=device) * 6.28
    indexer = Indexer("indexer", 0, V32, build, shape.index, Rotary(torch.cat([angles.cos(), angles.sin()], dim=1)))
    x, q_latent = pool.random(tokens, V32.hidden_size), pool.random(tokens, V32.q_lora_rank)
    metadata = replace(metadata, index_caches=keys.layers)

    def attend() -> Tensor:
        indexer.pick(x, q_latent, metadata)
        return kernels.attend_picked_latent(q, q_rotary, up, pool.cache, metadata, SCALE)

    return attend


def deepseek(device: torch.device, shrink: int) -> None:
    """The published checkpoint is quantised, so its indexer's keys are FP8 whatever the KV is."""
    formats: dict[str, tuple[Format, Format]] = {
        "Sparse, ms": ("plain", "fp8"),
        "With fp8 KV, ms": ("fp8", "fp8"),
        "With 16-bit indexer keys, ms": ("plain", "plain"),
    }
    shapes = [latent_shape(128)]
    for of_kv, of_keys in formats.values():
        build = Builder(DummyWeights(torch.bfloat16, device), kernels_for(device), of_keys, 16, 1)
        shapes.append(replace(latent_shape(128, of_kv), index=build.index_shape(1, V32.index_head_dim, 2048 // shrink)))
    print_header("DeepSeek-V3.2's attention, one layer", "Dense MLA, ms", *formats)
    for name, (requests, count) in {"decode 32 x 100k": (32, 1), "a 2k chunk over 100k": (1, 2048 // shrink)}.items():
        dense, *sparse = seconds(
            [one_layer(shape, requests, 100_000 // shrink, count, device) for shape in shapes], device
        )
        print_row(name, f"{dense * 1e3:.3f}", *(f"{own * 1e3:.3f} ({dense / own:.2f} x as fast)" for own in sparse))


def qwen4(device: torch.device, shrink: int) -> None:
    folder = save_shape("qwen4-35b-a3b", quantization=FP8_BLOCKS, **SMALL_QWEN4 if shrink > 1 else {})
    longest = 200_000 // shrink
    settings = {"device": device.type, "max_model_len": longest + 1024, "max_num_seqs": 16}
    engine = start_engine(folder, EngineSettings.parse(load_format="dummy", dtype="bfloat16", **settings))
    engine.scheduler.submit(sequence(engine, longest, 1))
    began = time.perf_counter()
    while not (outputs := engine.step()):
        pass
    assert outputs[0].finish_reason == "length"
    print_header("Qwen4-35B-A3B's shape in FP8", "ms", "Time ratio")
    print_row("a 200k-token prompt, in all", f"{(time.perf_counter() - began) * 1e3:.0f}", "")
    short, long = (step_seconds(engine, Load(1, context)) for context in (1024, longest))
    print_row("decode 1 x 1k", f"{short * 1e3:.2f}", "")
    print_row("decode 1 x 200k", f"{long * 1e3:.2f}", f"{long / short:.2f}")


def attention_outputs(kv_format: Format, length: int, device: torch.device) -> Tensor:
    """The last 64 tokens' outputs, for Gaussian latents whose channels differ in scale by up to ten times."""
    torch.manual_seed(0)
    kernels = kernels_for(device, kv_format)
    pool = Sequences(latent_shape(16, kv_format), kernels, [length], device, length)
    up = kernels.prepare_up(pool.random(16, 2 * HEAD, LATENT) * LATENT**-0.5)
    norm, metadata = Norm(torch.logspace(-0.7, 0.3, LATENT).to(up), 1e-6), pool.advance([length])
    q, entries = pool.random(length, 16, HEAD + ROTARY), pool.random(length, LATENT + ROTARY)
    q_rotary = kernels.write_latent(q[..., HEAD:], entries, pool.cache, metadata, None, norm)
    return kernels.attend_latent(q[..., :HEAD], q_rotary, up, pool.cache, metadata, SCALE)[-64:].float()


def latents(device: torch.device, shrink: int) -> None:
    formats: list[Format] = ["plain", "fp8", "kvarn4"]
    shapes = [latent_shape(16, each) for each in formats]
    times = seconds([one_layer(shape, 64, 16384 // shrink, 1, device) for shape in shapes], device)
    sizes = [shape.layout.block_bytes / shape.layout.block_size for shape in shapes]
    outputs = [attention_outputs(each, 4096, device) for each in formats]
    print_header("MLA's format, at 16 heads", "Tokens", "Decode 64 x 16k, ms", "Speed ratio", "Output's relative error")
    for name, size, own, output in zip(formats, sizes, times, outputs, strict=True):
        error = (output - outputs[0]).norm() / outputs[0].norm()
        print_row(name, f"{sizes[0] / size:.2f} x", f"{own * 1e3:.3f}", f"{times[0] / own:.2f}", f"{error:.4f}")


if __name__ == "__main__":
    tables = {"deepseek": deepseek, "latents": latents, "qwen4": qwen4}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables)
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    print("a dry run on the CPU" if arguments.dry_run else torch.cuda.get_device_name())
    for table in [arguments.table] if arguments.table else tables:
        tables[table](*((torch.device("cpu"), 128) if arguments.dry_run else (torch.device("cuda", 0), 1)))
        torch.cuda.empty_cache()
