import socket
import threading
from contextlib import closing, suppress

import pytest
import torch

from disagg.kvcache.storage import KVStorage
from disagg.protocol.layout import KVLayout
from disagg.protocol.listen import listen
from disagg.transfer.staging import Staging
from disagg.transfer.tcp import TcpLink, TcpSource, TransferError
from tests.support.devices import DEVICE

LAYOUTS = {
    "gqa": KVLayout(kind="gqa", layers=32, heads=8, width=128, dtype="bfloat16", block_size=16),
    "mla": KVLayout(kind="mla", layers=3, heads=1, width=576, rotary_width=64, dtype="float32", block_size=16),
    "odd": KVLayout(kind="mla", layers=1, heads=1, width=10, rotary_width=2, dtype="float16", block_size=1),
}
THEIRS, OURS = [9, 2, 11, 0, 5, 6, 7, 3, 10], [1, 8, 3, 4, 11, 0, 9, 6, 5]


def random_pool(layout):
    storage = KVStorage(layout, 12, DEVICE)
    raw = storage.tensor.flatten(1).view(torch.uint8).random_(256)  # every bit pattern, NaNs included
    raw.sum().item()  # waits for the device
    return Staging(storage), raw


@pytest.fixture(params=LAYOUTS)
def pools(request):
    (source, theirs), (sink, ours) = (random_pool(LAYOUTS[request.param]) for _ in range(2))
    with closing(TcpSource(source, listen("127.0.0.1", 0))) as server:
        server.grant("lease", THEIRS)
        yield server, sink, theirs, ours


def pull(sink, port, name, theirs, ours):
    with closing(TcpLink(sink, "127.0.0.1", port)) as link:
        return sum(piece.result() for piece in link.pull(name, theirs, ours))


def test_the_blocks_arrive_whole_and_no_other_changes(pools):
    server, sink, theirs, ours = pools
    expected = ours.clone()
    expected[OURS] = theirs[THEIRS]
    assert pull(sink, server.port, "lease", THEIRS, OURS) == theirs[THEIRS].numel()
    assert torch.equal(ours, expected)


def test_only_granted_blocks_can_be_read(pools):
    server, sink, _, ours = pools
    before = ours.clone()
    server.grant("revoked", [2])
    server.revoke("revoked")
    for name, block in [("lease", 1), ("unknown", 2), ("revoked", 2)]:
        with pytest.raises(TransferError, match="lease is gone"):
            pull(sink, server.port, name, [block], [0])
    assert torch.equal(ours, before)


def relay(listener, port, damage):
    """Pass one request on, and the start of its reply back through `damage`."""
    with (
        listener,
        listener.accept()[0] as near,
        socket.create_connection(("127.0.0.1", port)) as far,
        suppress(OSError),
    ):
        far.sendall(near.recv(4096))
        near.sendall(damage(bytearray(far.recv(20, socket.MSG_WAITALL))))
        while damage is flip:
            near.sendall(far.recv(2**20))


def flip(data):
    data[-1] ^= 1
    return data


@pytest.mark.parametrize(("damage", "message"), [(flip, "checksum"), (bytes, "connection failed")], ids=["flip", "cut"])
def test_a_damaged_piece_is_never_written(pools, damage, message):
    server, sink, _, ours = pools
    before, listener = ours.clone(), listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    threading.Thread(target=relay, args=(listener, server.port, damage), daemon=True).start()
    with pytest.raises(TransferError, match=message):
        pull(sink, port, "lease", [2], [0])
    assert torch.equal(ours, before)
