"""A GPU that is not there. Launches compile its real binaries, and fail as they would if one did not fit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.devices import ON_GPU

# The capability, the multiprocessors, and the KiB of shared memory that a program may have, from NVIDIA's tables.
CARDS = {
    "A100": ((8, 0), 108, 163),
    "L4": ((8, 9), 58, 99),
    "H100": ((9, 0), 132, 227),
    "B200": ((10, 0), 148, 227),
    "RTX5090": ((12, 0), 170, 99),
}
TENSOR_MEMORY_COLUMNS = 512


def compile_only(card):
    """From here on a launch compiles and does not run. Returns the kernels that fit, as they are built."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.errors import OutOfResources
    from triton.runtime.jit import JITFunction

    from disagg.kernels.gpu import hardware

    (major, minor), multiprocessors, shared_kib = CARDS[card]
    built, run = {}, JITFunction.run

    class Driver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", 10 * major + minor, 32)

    def build(self, *arguments, **options):
        kernel = run(self, *arguments, **(options | {"warmup": True}))
        if kernel.metadata.shared > shared_kib * 1024:
            raise OutOfResources(kernel.metadata.shared, shared_kib * 1024, "shared memory")
        if (kernel.metadata.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
            raise OutOfResources(kernel.metadata.tmem_size, TENSOR_MEMORY_COLUMNS, "tensor memory")
        built[kernel.hash] = kernel

    triton.runtime.driver.set_active(Driver())
    JITFunction.run = build
    hardware.STAND_IN = hardware.Hardware((major, minor), multiprocessors, shared_kib * 1024)
    return built


def run_compiler(module, *arguments):
    """The JSON that this module prints. It has a process of its own, since this one interprets its kernels."""
    if ON_GPU:
        pytest.skip("here the other tests run the real binaries")
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *arguments]
    result = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def built_for_an_h100(which):
    """The names of the kernels, each of which must fit its shared memory."""
    kernels = run_compiler("tests.support.crosscompile", which)
    assert [name for name, shared in kernels if shared > 227 * 1024] == []
    return {name for name, _ in kernels}
