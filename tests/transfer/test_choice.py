"""Which transports `auto` passes over."""

import socket

import pytest
import torch

from disagg.transfer import cuda_ipc, nixl
from disagg.transfer.cuda_ipc import Location, require_reachable
from disagg.transfer.interface import TransferError


def test_rdma_needs_a_device_that_this_process_can_open(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(nixl, "VERBS_DEVICES", folder := tmp_path_factory.mktemp("ib"))
    (folder / "rdma_cm").touch()
    with socket.socket(socket.AF_UNIX) as unopenable:  # as a device is that the container was not given
        unopenable.bind(str(folder / "uverbs0"))
        assert not nixl.has_rdma()
        (folder / "uverbs1").touch()
        assert nixl.has_rdma()


def test_cuda_ipc_refuses_another_host_and_a_card_without_peer_access(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda device, peer: peer == 1)
    monkeypatch.setattr(cuda_ipc, "_card", lambda index: f"card {index}")
    ours, device = Location("here", "card 0"), torch.device("cuda", 0)
    for card in ("card 0", "card 1", "a hidden card"):
        require_reachable(ours, Location("here", card), device)
    with pytest.raises(TransferError, match="cuda:0 has no peer access to cuda:2"):
        require_reachable(ours, Location("here", "card 2"), device)
    with pytest.raises(TransferError, match="another host"):
        require_reachable(ours, Location("there", "card 0"), device)
