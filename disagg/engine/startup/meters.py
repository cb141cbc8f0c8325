"""How much of a device's memory this process uses, and how much it may."""

import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import torch
from filelock import FileLock

from disagg.engine.startup.gpus import installed_gpus

MIB = 2**20
GIB = 2**30


class GpuMeter:
    """The driver reports only the whole card's use, so this process's is the growth since its context was made."""

    _LARGEST_CONTEXT = 768 * MIB
    _LARGEST_NCCL = 1536 * MIB
    headroom = 256 * MIB  # for small allocations, and kernels that the libraries load on first use
    default_pool_limit = None

    def __init__(self, device: torch.device, utilization: float, ranks: int) -> None:
        torch.cuda.set_device(device)
        self._device = device
        free, total = self._free_and_total()
        self._others = max(total - free - self._LARGEST_CONTEXT - (self._LARGEST_NCCL if ranks > 1 else 0), 0)
        self.available = total - self._others  # to this process, what it holds included
        self.budget = int(total * utilization)  # its share

    def used(self) -> int:
        free, total = self._free_and_total()
        return total - free - self._others

    def transient(self, work: Callable[[], None]) -> int:
        """What `work` needs at its peak, over what it keeps."""
        torch.cuda.reset_peak_memory_stats(self._device)
        work()
        # A later mix of sizes may pack worse than this one did.
        return int(1.5 * (torch.cuda.max_memory_allocated(self._device) - torch.cuda.memory_allocated(self._device)))

    def set_aside(self, size: int) -> None:
        """Leave one free segment in torch's allocator. Every step's tensors are cut from it, so use never grows."""
        torch.cuda.empty_cache()
        torch.empty(size, dtype=torch.uint8, device=self._device)

    def _free_and_total(self) -> tuple[int, int]:
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)


class CpuMeter:
    headroom = 512 * MIB  # for attention over deep contexts, and the allocator's own ways
    default_pool_limit = GIB

    def __init__(self, sharers: int) -> None:
        self._process = psutil.Process()
        free = host_room()
        self.available = self.used() + free
        self.budget = self.used() + free // sharers

    def used(self) -> int:
        return self._process.memory_info().rss

    def transient(self, work: Callable[[], None]) -> int:
        peak = self.used()
        stop = threading.Event()

        def watch() -> None:
            nonlocal peak
            while not stop.wait(0.005):
                peak = max(peak, self.used())

        threading.Thread(target=watch, daemon=True).start()
        try:
            work()
        finally:
            stop.set()
        return max(peak - self.used(), 0)

    def set_aside(self, size: int) -> None:
        pass


Meter = GpuMeter | CpuMeter


@contextmanager
def measuring_alone(devices: list[torch.device]) -> Iterator[None]:
    """Engines on one GPU start in turn, or each would take the other's growth for its own."""
    cards = {str(torch.cuda.get_device_properties(device).uuid) for device in devices if device.type == "cuda"}
    with ExitStack() as locks:
        for card in sorted(cards):
            locks.enter_context(FileLock(Path(tempfile.gettempdir(), f"disagg-{os.getuid()}-{card}.lock")))
        yield


def share_cores(sharers: int) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, usable_cores() // sharers))


def host_room() -> int:
    return min([psutil.virtual_memory().available, *cgroup_room()])


def gpus_of_machine() -> int:
    """Whose workers share its memory. A Pod sees only its own, so one with no memory limit assumes eight."""
    is_unlimited = min(cgroup_room(), default=math.inf) > psutil.virtual_memory().total
    assumed = 8 if is_unlimited and "KUBERNETES_SERVICE_HOST" in os.environ else 1
    return max(installed_gpus(), torch.cuda.device_count(), assumed)


def cgroup_room(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """What each memory limit over this process still allows. File cache counts as room: it can be dropped."""
    rooms = []
    for folder in _cgroup_folders(root, membership):
        for limit_file, used_key in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):  # no such controller, or "max"
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                rooms.append(max(int((folder / limit_file).read_text()) - int(stat[used_key]), 0))
    return rooms


def usable_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    cores = [psutil.cpu_count(logical=False) or 1]
    if hasattr(os, "sched_getaffinity"):
        cores.append(len(os.sched_getaffinity(0)))
    for folder in _cgroup_folders(root, membership):
        with suppress(OSError, ValueError):
            quota, period = map(int, (folder / "cpu.max").read_text().split())
            cores.append(max(quota // period, 1))
    return min(cores)


def _cgroup_folders(root: Path, membership: Path) -> set[Path]:
    folders = {root, root / "memory"}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            folders |= {root / controller / part for part in (own, *own.parents)}
    return folders
