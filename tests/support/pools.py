"""Pools of random bytes. As a program, it exports one of each layout by a transport, until its input closes."""

import sys

import msgspec
import torch

from disagg.kernels.selection import kernels_for
from disagg.kvcache.storage import KVStorage
from disagg.protocol.layout import KVLayout
from disagg.protocol.messages import Export
from disagg.transfer.agent import Grant, Open, TransferAgent
from tests.support.devices import DEVICE

BLOCKS = 12
GRANTED = [9, 2, 11, 0, 5, 6, 7, 3, 10]
LAYOUTS = {
    "fp8": KVLayout(kind="gqa", layers=3, heads=2, head_dim=10, dtype="bfloat16", format="fp8", block_size=5),
    "kvarn4": KVLayout(kind="gqa", layers=3, heads=1, head_dim=64, dtype="bfloat16", format="kvarn4", block_size=128),
    "gqa": KVLayout(kind="gqa", layers=32, heads=8, head_dim=128, dtype="bfloat16", block_size=16),
    "mla": KVLayout(kind="mla", layers=3, heads=1, head_dim=576, rope_head_dim=64, dtype="float32", block_size=16),
    "state": KVLayout(
        kind="state", layers=3, heads=2, head_dim=49152, history_width=1920, dtype="bfloat16", block_size=1
    ),
    # Its rows are 20 bytes, so any padding or wide access would show.
    "unaligned": KVLayout(kind="mla", layers=3, heads=1, head_dim=10, rope_head_dim=2, dtype="float16", block_size=1),
}


def random_bytes(layout, seed):
    """[block, layer, byte], with every bit pattern, NaNs included."""
    shape = BLOCKS, layout.layers, layout.block_bytes // layout.layers
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


class Pool:
    def __init__(self, layout, seed, transport, readable):
        self.storage = KVStorage(layout, BLOCKS, DEVICE)
        self._bytes = self.storage.tensor[:BLOCKS].flatten(2).view(torch.uint8)
        self._bytes.copy_(random_bytes(layout, seed))
        self.agent = TransferAgent(self.storage, kernels_for(DEVICE))
        self.export = msgspec.convert(self.order(Open(transport, "127.0.0.1", 0, readable)), Export)

    def order(self, order):
        return msgspec.msgpack.decode(self.agent.handle(order).result(60))

    @property
    def bytes(self):
        return self._bytes.to("cpu", copy=True)


if __name__ == "__main__":
    pools = {name: Pool(layout, 0, sys.argv[1], readable=True) for name, layout in LAYOUTS.items()}
    for pool in pools.values():
        pool.order(Grant("lease", GRANTED))
    print(msgspec.json.encode({name: pool.export for name, pool in pools.items()}).decode(), flush=True)
    sys.stdin.read()
