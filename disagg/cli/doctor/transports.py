"""Which transports work between two workers on this machine, and how fast."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import active_children, get_context

import torch

from disagg.cli.doctor import pools
from disagg.cli.doctor.finding import Finding
from disagg.launch.process import follow_parent
from disagg.protocol.layout import KVLayout
from disagg.transfer.agent import TRANSPORTS
from disagg.transfer.nixl import has_rdma

LLAMA_8B = KVLayout(kind="gqa", layers=32, heads=8, head_dim=128, dtype="bfloat16", block_size=16)

_TIMEOUT_S = 120.0
_SLOW_BYTES_A_SECOND = 0.25e9
_REMEDIES = {
    "cuda-ipc": "let the workers see each other's GPUs and share an IPC namespace",
    "shm": "run the workers on Linux, as one user, with /proc mounted",
    "nixl": "install disagg[nixl], and check the RDMA device with ibv_devinfo",
    "tcp": "allow connections on loopback, and free some memory",
}


class _Pair:
    """The two processes between which a transport is measured. If one hangs or crashes, the other checks go on."""

    def __init__(self, layout: KVLayout, source: torch.device, destination: torch.device) -> None:
        self._layout, self._devices = layout, (source, destination)
        self._ends: list[ProcessPoolExecutor] = []

    def measure(self, transport: str) -> float | str:
        """Return a transport's bytes a second, or the reason that it does not work."""
        self._ends = self._ends or [ProcessPoolExecutor(1, get_context("spawn"), follow_parent) for _ in range(2)]
        (source, destination), layout = self._ends, self._layout
        try:
            destination.submit(pools.wake)
            offered = source.submit(pools.offer, transport, layout, self._devices[0]).result(_TIMEOUT_S)
            return destination.submit(pools.pull, transport, layout, self._devices[1], *offered).result(_TIMEOUT_S)
        except (TimeoutError, BrokenProcessPool) as error:
            self.close()
            return f"a copy took over {_TIMEOUT_S:.0f} s" if isinstance(error, TimeoutError) else "its process crashed"
        except Exception as error:  # the transport's reason, or a device that is out of memory
            return str(error).partition("\n")[0]

    def close(self) -> None:
        for process in active_children():  # a copy cannot be aborted, so they might never end by themselves
            process.kill()
        while self._ends:
            self._ends.pop().shutdown(cancel_futures=True)


def check_transports(
    layout: KVLayout, source: torch.device, destination: torch.device, asked: str, needed: bool
) -> Iterator[Finding]:
    """Measure every transport. `asked` is --kv-transport, and `needed` says whether there is a prefill worker."""
    # Those that `auto` would take on a machine like this, if they work.
    expected = {"cuda-ipc": source.type == "cuda", "shm": source.type == "cpu", "nixl": has_rdma(), "tcp": True}
    pair, chosen = _Pair(layout, source, destination), None
    try:
        for name in TRANSPORTS:
            wanted = name == asked or (asked == "auto" and expected.get(name, True))
            if isinstance(rate := pair.measure(name), str):
                yield _unusable(name, rate, named=name == asked, wanted=wanted, is_last=needed and chosen is None)
                continue
            taken = wanted and chosen is None
            chosen = name if taken else chosen
            yield _usable(name, rate, layout, taken and needed)
    finally:
        pair.close()


def _usable(name: str, rate: float, layout: KVLayout, taken: bool) -> Finding:
    copy_s = 1000 * layout.block_bytes / layout.block_size / rate
    found = f"{rate / 1e9:.2f} GB/s, or {1e3 * copy_s:,.1f} ms for the KV of 1,000 tokens"
    found += ", with no RDMA device" if name == "nixl" and not has_rdma() else ""
    found += ". Workers would use this one" if taken else ""
    if taken and rate < _SLOW_BYTES_A_SECOND:
        advice = "that is slow for one machine: stop what else keeps it busy, or pass --prefill 0"
        return Finding(name, "warn", found, advice, {"bytes_per_s": rate})
    return Finding(name, "ok", found, figures={"bytes_per_s": rate})


def _unusable(name: str, reason: str, named: bool, wanted: bool, is_last: bool) -> Finding:
    if named:
        return Finding(name, "fail", reason, "leave --kv-transport at auto, or name one that works")
    if not wanted:
        return Finding(name, "skip", reason)
    return Finding(name, "fail" if name == "tcp" and is_last else "warn", reason, _REMEDIES.get(name))
