"""How long a checkpoint takes to load in AWQ, beside the same shape in bfloat16.

Each is written with random values to a temporary folder just before it is loaded, so both are read from the page cache.
"""

import argparse
import json
import re
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.measure import print_header, print_row
from benchmarks.shapes import SHAPES
from disagg.config.settings import EngineSettings
from disagg.distributed.sharding import Dimension, full_size
from disagg.kernels.selection import kernels_for
from disagg.models.families import FAMILIES
from disagg.models.interface import Model
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import ModelConfig, ModelFiles
from disagg.models.loader.source import open_weights
from disagg.models.loader.weights import ShapeWeights, Weights

GROUP = 128
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
FORMATS = {"bfloat16": {"dtype": "bfloat16"}, "AWQ": {"dtype": "float16", "quantization_config": AWQ}}
TINY = {"num_hidden_layers": 1, "vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1024}


class Load(NamedTuple):
    seconds: float
    weights_bytes: int
    stranded_bytes: int  # on a GPU: reserved beyond the weights, and so lost to the KV pool
    peak_bytes: int  # the most that was reserved beyond the weights while loading


class Listing(ShapeWeights):
    """It notes the name and shape of each tensor that a model asks for."""

    def __init__(self) -> None:
        super().__init__(torch.bfloat16, ranks=1)
        self.shapes: dict[str, tuple[int, ...]] = {}

    def fill(self, out: Tensor, name: str, *shape: Dimension) -> None:
        self.shapes[name] = tuple(map(full_size, shape))


def build(config: ModelConfig, weights: Weights) -> Model:
    return FAMILIES[config.family](config.values, Builder(weights, kernels_for(weights.device), "plain", 16, 1))


def draw(name: str, shape: tuple[int, ...], config: ModelConfig, device: torch.device) -> dict[str, Tensor]:
    """What a checkpoint holds for this tensor, by the last part of each name."""

    def floats(*sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=config.values.dtype, device=device).uniform_(0.001, 0.02).cpu()

    def words(*sizes: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, sizes, dtype=torch.int32, device=device).cpu()

    if not (config.quantization and name.endswith("_proj.weight")):
        return {name.rpartition(".")[2]: floats(*shape)}
    outputs, inputs = shape
    groups = inputs // GROUP
    return {
        "qweight": words(inputs, outputs // 8),
        "qzeros": words(groups, outputs // 8),
        "scales": floats(groups, outputs),
    }


def write(folder: Path, config: ModelConfig, device: torch.device) -> None:
    """A shard for each layer. Layers have the same values, which saves drawing them and changes no load's time."""
    build(config, listing := Listing())
    drawn: dict[str, dict[str, Tensor]] = {}
    shards: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, shape in listing.shapes.items():
        shard, part = found.groups() if (found := re.fullmatch(r"(model\.layers\.\d+)(\..*)", name)) else (name, name)
        if part not in drawn:
            drawn[part] = draw(name, shape, config, device)
        shards[f"{shard}.safetensors"] |= {f"{name.rpartition('.')[0]}.{end}": t for end, t in drawn[part].items()}
    with ThreadPoolExecutor(8) as writers:
        list(writers.map(save_file, shards.values(), [folder / shard for shard in shards]))
    index = {"weight_map": {name: shard for shard, tensors in shards.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def reserved_bytes(device: torch.device) -> int:
    """Once the device has finished, and torch has given back all that it can."""
    if device.type != "cuda":
        return 0
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def write_and_load(fields: dict[str, object], device: torch.device) -> Load:
    with tempfile.TemporaryDirectory(prefix="disagg-loading-") as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        config, on_gpu = ModelConfig(ModelFiles(folder), list(FAMILIES)), device.type == "cuda"
        write(Path(folder), config, device)
        before = reserved_bytes(device)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        weights = open_weights(config, EngineSettings(), config.values.dtype, device)
        model = build(config, weights)
        weights.finish()
        after = reserved_bytes(device)
        seconds, peak = time.perf_counter() - began, torch.cuda.max_memory_reserved() if on_gpu else 0
        del model  # it had to live until its memory was counted
    return Load(seconds, weights.taken_bytes, after - before - weights.taken_bytes, peak - before - weights.taken_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=["llama-8b", "qwen3-30b-a3b"], default="llama-8b")
    parser.add_argument("--layers", type=int, help="Load so many layers, in place of all the shape's.")
    arguments = parser.parse_args()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    shape = SHAPES[arguments.shape] | ({"num_hidden_layers": arguments.layers} if arguments.layers else {})
    for fields in FORMATS.values():  # CUDA starts, and loads each kernel, on first use
        write_and_load(shape | TINY | fields, device)
    print_header(
        f"{arguments.shape} on {device}", "Load, s", "Weights, GiB", "Reserved beyond them, MiB", "At the peak, MiB"
    )
    loads = {}
    for name, fields in FORMATS.items():
        load = loads[name] = write_and_load(shape | fields, device)
        beyond = (
            f"{size / 2**20:.0f}" if device.type == "cuda" else "" for size in (load.stranded_bytes, load.peak_bytes)
        )
        print_row(name, f"{load.seconds:.2f}", f"{load.weights_bytes / 2**30:.2f}", *beyond)
    print(f"\nAWQ takes {loads['AWQ'].seconds / loads['bfloat16'].seconds:.2f} times as long as bfloat16.")


if __name__ == "__main__":
    main()
