"""The CUDA driver's functions that torch does not offer."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from disagg.kernels.interface import Ints
from disagg.transfer.interface import TransferError

# CUmemcpyAttributes: read the source in stream order, no location hints, and leave the multiprocessors alone.
_BY_COPY_ENGINE = (ctypes.c_int * 6)(1, 0, 0, 0, 0, 1)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def bind(device: torch.device) -> None:
    """The driver needs the calling thread to have a context, which any call of the runtime binds."""
    torch.cuda.set_device(device)
    torch.cuda.current_stream().query()


def call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise TransferError(f"{function} gave {(name.value or b'an unknown error').decode()}")


def pin(memory: torch.Tensor, device: torch.device) -> Callable[[], None]:
    """Let the copy engines reach this host memory, until the call that it returns."""
    bind(device)
    call("cuMemHostRegister_v2", ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(memory.nbytes), 0)

    def unpin() -> None:
        bind(device)
        call("cuMemHostUnregister", ctypes.c_void_p(memory.data_ptr()))

    return unpin


def copy_many(targets: Ints, sources: Ints, sizes: Ints, stream: torch.cuda.Stream) -> None:
    """Queue copies between addresses. They take no kernel, so they neither wait for a step nor interrupt one."""
    handle, copies = ctypes.c_void_p(stream.cuda_stream), np.array([targets, sources, sizes], np.uint64)
    if not hasattr(_driver(), "cuMemcpyBatchAsync"):  # before CUDA 12.8
        for copy in copies.T.tolist():
            call("cuMemcpyAsync", *map(ctypes.c_uint64, copy), handle)
        return
    lists = [ctypes.c_void_p(row.ctypes.data) for row in copies]
    attributes = _BY_COPY_ENGINE, ctypes.byref(ctypes.c_size_t(0)), ctypes.c_size_t(1)
    call(
        "cuMemcpyBatchAsync", *lists, ctypes.c_size_t(len(sizes)), *attributes, ctypes.byref(ctypes.c_size_t()), handle
    )
