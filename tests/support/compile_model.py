"""Compiles all that a worker would launch for a published model: `python -m ... CARD MODEL [SETTINGS_JSON]`.

The real layers run on tensors that have no memory. It prints the kernels, and the tiles that they were given.
"""

import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from disagg.config.parallelism import Parallelism
from disagg.distributed.collectives import TensorParallelGroup
from disagg.engine.forward import Batch, Forward, Limits, ModelPass, SharedInputs, cache_layout
from disagg.kernels.context_parallel import over_context_ranks
from disagg.kernels.gpu import ops as gpu
from disagg.kernels.gpu import tiles
from disagg.kernels.gpu.hardware import hardware
from disagg.kernels.interface import SamplingTensors
from disagg.kernels.selection import in_format
from disagg.kvcache.storage import KVStorage
from disagg.models.families import FAMILIES, build_model
from disagg.models.layers.builder import Builder
from disagg.models.loader.config import ModelConfig, ModelFiles
from disagg.models.loader.weights import DummyWeights
from tests.support.absent_gpu import compile_only
from tests.support.published import save_published

META = torch.device("meta")
LONGEST_RUN = 5
# Each step's tokens by sequence: decodes, drafts, and prompts of the sizes at which the largest tiles change.
STEPS = [[1], [1] * 64, [LONGEST_RUN, 2], [1, 255], [1023] * 4]


class NoWeights(DummyWeights):
    def fill(self, out, name, *shape):
        pass

    def quantizes_inputs(self, scheme):
        """As on the card, which these tensors are not on."""
        return self.activations == "always" or (scheme.quantize_inputs and hardware(META).has_fp8)


def launch_steps(name, kv_format="plain", dtype="bfloat16", narrow=False, quantization=None, shape=()):
    with tempfile.TemporaryDirectory() as folder:
        changes = {"quantization_config": quantization} if quantization else {}
        config = ModelConfig(ModelFiles(save_published(name, Path(folder), **changes)), list(FAMILIES), impl="auto")
    weights, kernels = NoWeights(getattr(torch, dtype), META), in_format(gpu, kv_format)
    weights.quantization, weights.tp_group = config.quantization, TensorParallelGroup(0, Parallelism(*shape))
    kernels = over_context_ranks(kernels, weights.tp_group.context)
    if narrow:
        weights.activations = "always"
    build = Builder(weights, kernels, kv_format, 128 if kv_format == "kvarn4" else 16, 1024)
    model = build_model(config, build)
    limits, cache = Limits(64, 4096, 1024, config.values.vocab_size, LONGEST_RUN), cache_layout(model)
    storages = [KVStorage(layout, 1, META) for layout in cache.storages]
    stage = ModelPass(model, kernels, limits, LONGEST_RUN)
    forward = Forward(stage, SharedInputs(cache, limits, META), storages, TensorParallelGroup())
    for counts in STEPS:
        spans = [(index, 0, count) for index, count in enumerate(counts)]
        logits = forward.run(Batch(spans, [0] * sum(counts), sampled=[0]))
    floats, ints = torch.empty(1), torch.empty(2, dtype=torch.int32)
    kernels.sample(logits, SamplingTensors(floats, ints, floats, floats, ints), ints)
    rows = storages[0].rows
    kernels.copy_rows(rows, rows, torch.empty(1, 2, dtype=torch.int64))


if __name__ == "__main__":
    built = compile_only(sys.argv[1])
    launch_steps(sys.argv[2], **json.loads(sys.argv[3]) if sys.argv[3:] else {})
    kernels = [
        {"name": f"{kernel.src.fn.fn.__module__.rpartition('.')[2]}.{kernel.name}", "shared": kernel.metadata.shared}
        for kernel in built.values()
    ]
    fitted = [
        {"name": f"{Path(code.co_filename).stem}.{code.co_name}", "asked": asdict(asked), "given": asdict(given)}
        for (code, asked, _), given in tiles._fitted.items()
    ]
    print(json.dumps({"kernels": kernels, "tiles": fitted}))
