"""The real cuda-bindings over a stand-in driver. It shows that the arguments arrive, and nothing of a real GPU."""

import ctypes
import mmap
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from disagg.transfer import cuda
from disagg.transfer.interface import TransferError

STREAM = SimpleNamespace(cuda_stream=0x7F0000001234)


@pytest.mark.parametrize(("driver_version", "batched"), [(13000, True), (12040, False)])
def test_pinning_ipc_and_copies_reach_the_driver_intact(tmp_path, request, driver_version, batched):
    pytest.importorskip("cuda.bindings")
    if not shutil.which("cc") or torch.version.cuda:
        pytest.skip("it needs a C compiler, and a torch that does not load the real driver")
    library, source = tmp_path / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    # In a process of its own, since the bindings load one driver for good.
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "DRIVER_VERSION": str(driver_version)}
    command = [sys.executable, "-m", "tests.transfer.test_driver_calls", library, str(batched)]
    result = subprocess.run(command, env=env, cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def check_pinning(memory, counter):
    unpin = cuda.pin(memory, memory.device)
    assert counter("registered_bytes") == memory.nbytes
    unpin()
    with pytest.raises(TransferError, match="cuMemHostUnregister gave CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED"):
        unpin()


def check_ipc(memory):
    handle, offset = cuda.export_ipc(memory[512:])
    assert (len(handle), offset) == (64, 512)
    base, unmap = cuda.open_ipc(handle, memory.device)
    assert base == memory.data_ptr()
    unmap()
    with pytest.raises(TransferError, match="cuIpcOpenMemHandle gave CUDA_ERROR_INVALID_VALUE"):
        cuda.open_ipc(b"\1" + handle[1:], memory.device)


def check_copies(memory, counter, batched):
    copies = np.array([[0, 900, 16], [100, 7, 1], [2000, 1000, 1024]])  # to, from, size
    for count in (1, 3):  # the bindings pass a list of one in a way of their own
        out, expected = torch.zeros_like(memory), torch.zeros_like(memory)
        for to, start, size in copies[:count]:
            expected[to : to + size] = memory[start : start + size]
        to, start, sizes = copies[:count].T
        cuda.copy_many(out.data_ptr() + to, memory.data_ptr() + start, sizes, STREAM)
        assert torch.equal(out, expected)
    assert (counter("batches"), counter("single_copies")) == ((2, 0) if batched else (0, 4))


if __name__ == "__main__":
    driver, cuda.bind = ctypes.CDLL(sys.argv[1]), lambda device: None
    page = torch.frombuffer(mmap.mmap(-1, 4096), dtype=torch.uint8).random_(1, 256)

    def read_counter(name):
        return ctypes.c_size_t.in_dll(driver, name).value

    check_pinning(page, read_counter)
    check_ipc(page)
    check_copies(page, read_counter, batched=sys.argv[2] == "True")
