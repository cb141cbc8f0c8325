"""One rank's share of DeepSeek-V3, without its collectives: `python -m benchmarks.large [--profile]`.

The worker has 16 ranks, expert parallelism and context parallelism of 4. A step is compared with the longer of the
times to read its bytes and to do its arithmetic. `--tokens` instead compares the tokens that the worker holds with and
without context parallelism. `--dry-run` does either on a CPU, with a small model whose figures mean nothing.
"""

import argparse
import gc
from unittest.mock import patch

import torch

from benchmarks.bandwidth import read_bytes_a_second
from benchmarks.loads import Load, running, step_seconds
from benchmarks.measure import print_header, print_row
from benchmarks.shapes import FP8_BLOCKS, save_shape
from disagg.bench.sim.collectives import nccl_bytes
from disagg.config.settings import EngineSettings
from disagg.engine.engine import Engine
from disagg.engine.startup.build import load_share
from disagg.engine.startup.outline import outline
from disagg.models.families import read_config
from disagg.models.layers.experts import Experts

RANKS, CONTEXT_RANKS = 16, 4
ATTENTION_FLOPS, GEMM_FLOPS = 660e12, 1300e12  # as published for FlashMLA and DeepGEMM's grouped GEMM on an H100
SMALL = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 2048, "moe_intermediate_size": 128}
SMALL |= {"vocab_size": 1024, "q_lora_rank": 128, "n_routed_experts": 64}


def routed(engine: Engine, load: Load) -> tuple[int, int, int]:
    """In one step, summed over the layers: the experts that this rank holds, those that get a token, and the tokens."""
    counts, call = torch.zeros(3, dtype=torch.int64), Experts.__call__

    def counting(self: Experts, x, metadata):
        ids = self.kernels.route(x, self.gate, self.bias, self.routing, metadata.slot_mapping)[1]
        own = ids[(ids >= self.held.local.start) & (ids < self.held.local.stop)]
        counts.add_(torch.tensor([len(self.held), len(own.unique()), len(own)]))
        return call(self, x, metadata)

    engine.runner.drop_graphs()
    with running(engine, load), patch.object(Experts, "__call__", counting):
        engine.step()
    return tuple(counts.tolist())


def worker_settings(is_dry_run: bool, context_ranks: int, **more: object) -> EngineSettings:
    return EngineSettings.parse(
        load_format="dummy", dtype="bfloat16", device="cpu" if is_dry_run else "cuda", tensor_parallel_size=RANKS,
        decode_context_parallel_size=context_ranks, enable_expert_parallel=True, **more,
    )  # fmt: skip


def tokens_held(folder: str, is_dry_run: bool) -> None:
    """With the default limits. No rank has joined, so an estimate of NCCL's memory is taken off each pool."""
    print_header("Context parallelism", "Pool, GB", "NCCL, GB", "Tokens", "Ratio")
    counts, limits = [], {"max_num_batched_tokens": 64, "max_num_seqs": 8, "max_model_len": 512} if is_dry_run else {}
    for context_ranks in (1, CONTEXT_RANKS):
        settings = worker_settings(is_dry_run, context_ranks, **limits)
        cache, nccl = load_share(folder, settings).cache, 0 if is_dry_run else nccl_bytes(settings.parallelism)
        size = cache.pool.num_free * cache.layout.pool_block_bytes
        counts.append(int(cache.capacity_tokens * (1 - nccl / size)))
        print_row(
            context_ranks, f"{size / 1e9:.2f}", f"{nccl / 1e9:.2f}", f"{counts[-1]:,}", f"{counts[-1] / counts[0]:.2f}"
        )
        gc.collect()
        torch.cuda.empty_cache()


def decode_steps(folder: str, is_dry_run: bool, profile: bool) -> None:
    loads = [Load(4, 256, decodes=4)] if is_dry_run else [Load(64, 8192), Load(8, 100_000), Load(1, 1024)]
    limits = {"max_num_seqs": 64, "max_num_batched_tokens": 64 if is_dry_run else 2048}
    settings = worker_settings(
        is_dry_run, CONTEXT_RANKS, **limits, max_model_len=max(load.context for load in loads) + 256
    )
    rate = 1e10 if is_dry_run else read_bytes_a_second()  # before the engine takes the memory
    loaded, config = load_share(folder, settings), read_config(folder, settings)
    engine, model = Engine(loaded.executor, loaded.scheduler), config.values
    cache, weights, _ = outline(config, torch.bfloat16, settings.parallelism, ("plain", 16), engine.runner.limits, None)
    layout, expert = cache.storages[0], 3 * model.hidden_size * model.moe_intermediate_size  # a byte for each weight
    weights -= 2 * model.hidden_size * model.vocab_size // RANKS  # of the embedding, a step reads only a few rows
    for layer in engine.runner.forward._model.layers:
        if isinstance(layer.mlp, Experts):
            layer.mlp.bias.zero_()  # a trained one balances the experts, and a made-up one does the opposite
    times = [step_seconds(engine, load, profile) for load in loads]
    print_header("Decode", "ms", "Experts read", "Reading, ms", "Arithmetic, ms", "Over the longer")
    for load, seconds in zip(loads, times, strict=True):
        (held, read, pairs), keys = routed(engine, load), load.streams * load.context // CONTEXT_RANKS
        reading = (weights - (held - read) * expert + keys * layout.block_bytes / layout.block_size) / rate
        heads = model.num_attention_heads // RANKS * CONTEXT_RANKS
        arithmetic = 2 * keys * layout.layers * heads * (layout.head_dim + layout.latent_dim) / ATTENTION_FLOPS
        arithmetic += 2 * (load.streams * (weights - held * expert) + pairs * expert) / GEMM_FLOPS
        figures = [f"{1e3 * each:.2f}" for each in (seconds, reading, arithmetic)]
        ratio = seconds / max(reading, arithmetic)
        print_row(f"{load.streams} x {load.context:,}", figures[0], f"{read / held:.0%}", *figures[1:], f"{ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--tokens", action="store_true")
    arguments = parser.parse_args()
    print("a dry run on the CPU" if arguments.dry_run else torch.cuda.get_device_name())
    model = save_shape("deepseek-v3", quantization=FP8_BLOCKS, **SMALL if arguments.dry_run else {})
    if arguments.tokens:
        tokens_held(model, arguments.dry_run)
    else:
        decode_steps(model, arguments.dry_run, arguments.profile)
