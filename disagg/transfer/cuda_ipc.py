"""Between GPU workers on one host. It calls the driver itself, since torch's own sharing leaves files in /dev/shm."""

import ctypes
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
import torch

from disagg.kernels.upload import upload
from disagg.transfer import cuda
from disagg.transfer.interface import Link, Site, TransferError
from disagg.transfer.mapped import GatherLink, PeerLink

_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_: ClassVar[Any] = [("opaque", ctypes.c_ubyte * 64)]


class Place(NamedTuple):
    """Where a pool lies."""

    host: str  # the kernel's boot id, which all containers of a machine share
    card: str

    @classmethod
    def of(cls, device: torch.device) -> "Place":
        return cls(Path("/proc/sys/kernel/random/boot_id").read_text().strip(), _card(device))


def _card(device: torch.device | int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def require_reachable(ours: Place, theirs: Place, device: torch.device) -> None:
    """A card that CUDA_VISIBLE_DEVICES hides cannot be asked about, and is left to the test copy."""
    if theirs.host != ours.host:
        raise TransferError("the peer is on another host")
    for index in range(torch.cuda.device_count()) if theirs.card != ours.card else ():
        if _card(index) == theirs.card and not torch.cuda.can_device_access_peer(device, index):
            raise TransferError(f"{device} has no peer access to cuda:{index}")


class CudaIpc:
    def __init__(self, site: Site) -> None:
        self._site, self._rows = site, site.storage.rows
        if not self._rows.is_cuda:
            raise TransferError("it needs a GPU worker")
        self._place = Place.of(self._rows.device)
        last = len(self._rows) - 1  # a spare row, onto itself: so that the kernel is compiled before serving
        site.kernels.copy_rows(self._rows, self._rows, upload(np.array([[last, last]]), self._rows.device))

    def export(self) -> bytes:
        # A handle names a whole allocation, of which the pool may be a part.
        start, base, handle = self._rows.data_ptr(), ctypes.c_uint64(), _Handle()
        self._call("cuMemGetAddressRange_v2", ctypes.byref(base), None, ctypes.c_uint64(start))
        self._call("cuIpcGetMemHandle", ctypes.byref(handle), base)
        # The place follows the handle, where a peer that expects only the handle passes over it.
        placed = bytes(handle) + msgspec.msgpack.encode(self._place)
        return msgspec.msgpack.encode((placed, start - base.value, self._rows.nbytes))

    def connect(self, host: str, address: bytes) -> Link:
        handle, offset, size = msgspec.msgpack.decode(address, type=tuple[bytes, int, int])
        base, device = ctypes.c_uint64(), self._rows.device
        if not (place := handle[ctypes.sizeof(_Handle) :]):
            raise TransferError("the peer does not say which GPU it has")
        require_reachable(self._place, peer := msgspec.msgpack.decode(place, type=Place), device)
        self._call("cuIpcOpenMemHandle_v2", ctypes.byref(base), _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
        # Labelled as on this GPU wherever it lies, since this GPU is the one that reads it.
        memory = torch._C._construct_storage_from_data_pointer(base.value + offset, device, size)
        theirs = torch.empty(0, dtype=torch.uint8, device=device).set_(memory)
        kind = GatherLink if peer.card == self._place.card else PeerLink
        # Until this is called, a dead peer's pool stays allocated and its replacement would find no room.
        return kind(self._site, theirs, lambda: self._call("cuIpcCloseMemHandle", base))

    def _call(self, function: str, *arguments: object) -> None:
        cuda.bind(self._rows.device)
        cuda.call(function, *arguments)
