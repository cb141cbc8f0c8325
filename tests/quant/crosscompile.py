"""Builds an H100's binaries for quantised weights, and prints each one's name, shared memory and spilled bytes."""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product

import torch
import triton

from disagg.kernels.gpu import hardware
from disagg.kernels.gpu import ops as gpu
from tests.quant.matrices import SCHEMES, random_stack
from tests.support.absent_gpu import compile_only

FEW = [("int4", False, 1, torch.bfloat16), ("int4", True, 1024, torch.bfloat16), ("fp8-block", True, 1, torch.bfloat16)]
ALL = [
    *product(SCHEMES, (False, True), (1, 32, 64, 256, 1024), [torch.bfloat16]),
    *product(("int4", "fp8-block"), (False, True), (1, 1024), (torch.float16, torch.float32)),
]


def launch(name, narrow, tokens, dtype):
    x = torch.empty(tokens, 1024, dtype=dtype)
    gate_up, down = (random_stack(name, 2, *shape, dtype, narrow)[0] for shape in ((1024, 1024), (1024, 512)))
    gpu.quantized_linear(gate_up[0], x[0])(x)
    gpu.experts(x, gate_up, down, torch.empty(tokens, 1), torch.empty(tokens, 1, dtype=torch.int32), x)


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


if __name__ == "__main__":
    kernels = compile_only("H100")
    hardware.GLUON_RELEASES = ()  # these are the portable kernels. The Hopper ones spill a few bytes
    for case in ALL if sys.argv[1] == "all" else FEW:
        launch(*case)
    print(json.dumps([(kernel.name, kernel.metadata.shared, spilled_bytes(kernel)) for kernel in kernels.values()]))
