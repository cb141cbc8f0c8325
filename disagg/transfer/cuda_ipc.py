"""The transport between GPU workers on one host. It calls the driver, since torch's IPC leaves files in /dev/shm."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from disagg.kernels.upload import upload
from disagg.transfer import cuda
from disagg.transfer.interface import Link, Site, TransferError
from disagg.transfer.mapped import GatherLink, PeerLink


class Location(NamedTuple):
    """The machine and the GPU that a pool is on."""

    host: str  # the kernel's boot id, which all containers of a machine share
    card: str

    @classmethod
    def of(cls, device: torch.device) -> "Location":
        return cls(Path("/proc/sys/kernel/random/boot_id").read_text().strip(), _card(device))


def _card(device: torch.device | int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def require_reachable(ours: Location, theirs: Location, device: torch.device) -> None:
    """Raise TransferError if this GPU cannot read the peer's.

    A card that CUDA_VISIBLE_DEVICES hides cannot be asked about, so the test copy decides for it.
    """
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
        self._location = Location.of(self._rows.device)
        last = len(self._rows) - 1  # copy a spare row onto itself, so that the kernel is compiled before serving
        site.kernels.copy_rows(self._rows, self._rows, upload(np.array([[last, last]]), self._rows.device))

    def export(self) -> bytes:
        handle, offset = cuda.export_ipc(self._rows)
        # The location follows the handle, so a peer that expects only the handle ignores it.
        return msgspec.msgpack.encode((handle + msgspec.msgpack.encode(self._location), offset, self._rows.nbytes))

    def connect(self, host: str, address: bytes) -> Link:
        handle, offset, size = msgspec.msgpack.decode(address, type=tuple[bytes, int, int])
        if not (location := handle[cuda.IPC_HANDLE_BYTES :]):
            raise TransferError("the peer does not say which GPU it has")
        require_reachable(self._location, peer := msgspec.msgpack.decode(location, type=Location), self._rows.device)
        # Until `unmap` is called, a dead peer's pool stays allocated and its replacement would find no room.
        base, unmap = cuda.open_ipc(handle[: cuda.IPC_HANDLE_BYTES], self._rows.device)
        link = GatherLink if peer.card == self._location.card else PeerLink
        return link(self._site, cuda.Memory(base + offset, size), unmap)
