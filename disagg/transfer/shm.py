"""The transport between CPU workers on one host. The pool is a memfd, opened through its owner's descriptor."""

import mmap
import os
import warnings

import msgspec
import torch

from disagg.transfer.interface import Link, Site, TransferError
from disagg.transfer.mapped import TensorLink


class SharedMemory:
    def __init__(self, site: Site) -> None:
        if site.storage.file is None:
            raise TransferError("it needs a CPU worker on Linux")
        self._site, self._file = site, site.storage.file

    def export(self) -> bytes:
        return msgspec.msgpack.encode((os.getpid(), self._file.fd, self._file.name))

    def connect(self, host: str, address: bytes) -> Link:
        pid, fd, name = msgspec.msgpack.decode(address, type=tuple[int, int, str])
        path = f"/proc/{pid}/fd/{fd}"
        try:
            # On another host or in another container, these numbers may name some other process's file.
            if not (name.startswith("disagg-kv-") and os.readlink(path) == f"/memfd:{name} (deleted)"):
                raise FileNotFoundError
            with open(path, "rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError:
            raise TransferError("the peer's memory cannot be seen from this process") from None
        with warnings.catch_warnings(action="ignore"):  # torch warns that it is read-only
            theirs = torch.frombuffer(memory, dtype=torch.uint8)
        return TensorLink(self._site, theirs, lambda: None)  # the mapping is freed with the tensor
