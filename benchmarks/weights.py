"""Quantised weights beside our own bfloat16: `python -m benchmarks.weights [steps|experts]`."""

import argparse
import gc
from functools import partial

import torch

from benchmarks.loads import Load, start, step_seconds
from benchmarks.measure import print_header, print_row, seconds_in_turn
from benchmarks.shapes import AWQ, FP8_BLOCKS, NVFP4
from disagg.kernels.interface import Routing
from disagg.kernels.selection import kernels_for
from disagg.models.layers.builder import Builder
from disagg.models.layers.experts import Experts
from disagg.models.loader.schemes import read_quantization
from disagg.models.loader.weights import DummyWeights

FP8_CHANNELS = {
    "quant_method": "compressed-tensors",
    "ignore": ["lm_head"],
    "config_groups": {
        "0": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
            "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
        }
    },
}
# Each one's quantization_config and --quantize-activations.
FORMATS = {
    "bfloat16": (None, "never"),
    "FP8, channels": (FP8_CHANNELS, "always"),
    "FP8, blocks": (FP8_BLOCKS, "always"),
    "W4A16": (AWQ, "never"),
    "W4A8": (AWQ, "always"),
    "NVFP4": (NVFP4, "never"),
}
LOADS = {"decode 1 x 1k": Load(1, 1024), "decode 64 x 2k": Load(64, 2048), "prefill 8k": Load(chunk=8192)}
QWEN3_30B_A3B = {"routing": Routing(8, normalize=True), "count": 128, "hidden": 2048, "inner": 768}
EXPERT_TOKENS = 64, 4096  # the experts of fewer would stay in the L2 cache between replays


def steps(shape: str = "llama-8b", loads: dict[str, Load] = LOADS, **settings: object) -> None:
    """The real engine's steps."""
    print_header(shape, *(f"{name}, ms" for name in loads))
    plain: list[float] = []
    for name, (config, activations) in FORMATS.items():
        engine = start(shape, config, quantize_activations=activations, **settings)
        times = [step_seconds(engine, load) for load in loads.values()]
        print_row(name, *_beside(times, plain := plain or times))
        del engine
        gc.collect()
        torch.cuda.empty_cache()


def experts(shape: dict[str, object] = QWEN3_30B_A3B, sizes: tuple[int, ...] = EXPERT_TOKENS) -> None:
    """One layer from its routed tokens to their weighted sum, and its two GEMMs alone. Both quantise activations."""
    from disagg.kernels.gpu.moe.experts import grouped_gemms
    from disagg.kernels.gpu.moe.sorting import SortedTokens

    device, layers = torch.device("cuda"), {}
    for name, (config, activations) in FORMATS.items():
        weights = DummyWeights(torch.bfloat16, device)
        weights.quantization, weights.activations = config and read_quantization(config, name), activations
        layers[name] = Experts("mlp", Builder(weights, kernels_for(device), "plain", 16, 1), **shape)
    columns, first = [], layers["bfloat16"]
    for tokens in sizes:
        x = torch.randn(tokens, first.gate.shape[1], dtype=torch.bfloat16, device=device)
        routed = first.kernels.route(x, first.gate, None, first.routing)
        works = [partial(each.kernels.experts, x, each.gate_up, each.down, *routed) for each in layers.values()]
        columns.append(seconds_in_turn(works))
    grouped = SortedTokens(routed[1], len(first.gate))
    columns.append(
        seconds_in_turn([partial(grouped_gemms, x, each.gate_up, each.down, grouped) for each in layers.values()])
    )
    rows = dict(zip(layers, zip(*columns, strict=True), strict=True))
    print_header("Qwen3-30B-A3B's experts", *(f"{tokens} tokens, ms" for tokens in sizes), "Those products alone")
    for name, times in rows.items():
        print_row(name, *_beside(times, rows["bfloat16"]))
    print_row("W4A8 beside W4A16", *_beside(rows["W4A8"], rows["W4A16"]))


def _beside(times: list[float], others: list[float]) -> list[str]:
    return [f"{time * 1e3:.3f} ({other / time:.2f} x as fast)" for time, other in zip(times, others, strict=True)]


if __name__ == "__main__":
    tables = {"steps": steps, "experts": experts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables, help="both, if it is left out")
    table = parser.parse_args().table
    if not torch.cuda.is_available():
        raise SystemExit("this measures a GPU, and torch sees none")
    print(torch.cuda.get_device_name())
    for name in [table] if table else tables:
        tables[name]()
