"""The CUDA driver's functions that torch does not offer, called through cuda-bindings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from disagg.kernels.interface import Ints
from disagg.transfer.interface import TransferError

IPC_HANDLE_BYTES = 64


@dataclass(frozen=True, slots=True)
class Memory:
    """A range of addresses, which numpy (on the host) or torch (on a GPU) can view as bytes without a copy."""

    address: int
    nbytes: int

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"data": (self.address, False), "shape": (self.nbytes,), "typestr": "|u1", "version": 3}

    __cuda_array_interface__ = __array_interface__


@cache
def _driver() -> Any:
    from cuda.bindings import driver  # only Linux has it, and only a GPU worker needs it

    return driver


def _call(function: str, *arguments: object) -> list[Any]:
    """Call the driver, and return the function's outputs."""
    status, *outputs = getattr(_driver(), function)(*arguments)
    if status:
        raise TransferError(f"{function} gave {status.name}")
    return outputs


def bind(device: torch.device) -> None:
    """Give the calling thread the device's context, which the driver needs. Any call of the runtime binds it."""
    torch.cuda.set_device(device)
    torch.cuda.current_stream().query()


def pin(memory: torch.Tensor, device: torch.device) -> Callable[[], None]:
    """Pin host memory so that the copy engines can reach it, and return a function that unpins it."""
    bind(device)
    _call("cuMemHostRegister", memory.data_ptr(), memory.nbytes, 0)

    def unpin() -> None:
        bind(device)
        _call("cuMemHostUnregister", memory.data_ptr())

    return unpin


def export_ipc(memory: torch.Tensor) -> tuple[bytes, int]:
    """The IPC handle of the allocation that holds a tensor, and the tensor's offset in that allocation."""
    bind(memory.device)
    base, _ = _call("cuMemGetAddressRange", memory.data_ptr())
    (handle,) = _call("cuIpcGetMemHandle", base)
    return _handle_bytes(handle).tobytes(), memory.data_ptr() - int(base)


def open_ipc(exported: bytes, device: torch.device) -> tuple[int, Callable[[], None]]:
    """Map another process's allocation, and return its address and a function that unmaps it."""
    bind(device)
    _handle_bytes(handle := _driver().CUipcMemHandle())[:] = exported
    (base,) = _call("cuIpcOpenMemHandle", handle, _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)

    def unmap() -> None:
        bind(device)
        _call("cuIpcCloseMemHandle", base)

    return int(base), unmap


def _handle_bytes(handle: Any) -> memoryview:
    """A view of an IPC handle's bytes. It goes by address, since newer bindings hide the `reserved` field."""
    return np.asarray(Memory(handle.getPtr(), IPC_HANDLE_BYTES)).data


def copy_many(destinations: Ints, sources: Ints, sizes: Ints, stream: torch.cuda.Stream) -> None:
    """Queue copies between addresses. They use no kernel, so they neither wait for a step nor interrupt one."""
    driver, lengths = _driver(), sizes.tolist()
    pointers = [list(map(driver.CUdeviceptr, addresses.tolist())) for addresses in (destinations, sources)]
    if attributes := _batch_attributes():
        _call("cuMemcpyBatchAsync", *pointers, lengths, len(lengths), [attributes], [0], 1, stream.cuda_stream)
    else:
        for copy in zip(*pointers, lengths, strict=True):
            _call("cuMemcpyAsync", *copy, stream.cuda_stream)


@cache
def _batch_attributes() -> Any:
    """The attributes of a batched copy, or None if the driver has no such call.

    CUDA 12.8 added the call. CUDA 13 changed its arguments, so the bindings for 13 need a driver for 13.
    """
    driver = _driver()
    if _call("cuDriverGetVersion")[0] < (13000 if driver.CUDA_VERSION >= 13000 else 12080):
        return None
    attributes = driver.CUmemcpyAttributes()
    attributes.srcAccessOrder = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    attributes.flags = driver.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE  # so, on the copy engines
    return attributes
