"""Whether the devices are there, and can run the kernels."""

import os
import shutil
from collections.abc import Iterator

import torch

from disagg.cli.doctor.cluster import Cluster, WorkerDevices
from disagg.cli.doctor.finding import Finding
from disagg.config.errors import DisaggError
from disagg.engine.startup.meters import CpuMeter, usable_cores
from disagg.engine.startup.sizing import in_units
from disagg.kernels.selection import kernel_set

_OLDEST_GPU = (8, 0)  # Ampere, the first with bfloat16


def check_devices(cluster: Cluster, workers: list[WorkerDevices]) -> Iterator[Finding]:
    devices = list(dict.fromkeys(device for worker in workers for device in worker.devices))
    if devices[0].type == "cpu":
        yield from _check_cpu(cluster)
        return
    for device in devices:
        yield _check_gpu(device, cluster.engine.gpu_memory_utilization)
    yield _check_triton(devices[0])
    if any(worker.sharers > 1 for worker in workers):
        advice = "pass --prefill 0, which is faster here" if cluster.prefill else "lower --decode"
        yield Finding("device", "warn", f"{sum(cluster.ranks)} ranks would split {len(devices)} GPU(s)", advice)


def _check_cpu(cluster: Cluster) -> Iterator[Finding]:
    cores, free, kind = usable_cores(), CpuMeter(1).available, torch.backends.cpu.get_cpu_capability()
    yield Finding("device", "ok", f"CPU ({kind}), {cores} core(s), {in_units(free)} free, torch {torch.__version__}")
    if (ranks := sum(cluster.ranks)) > cores:
        advice = "pass --prefill 0" if cluster.prefill else "lower --decode or --tensor-parallel-size"
        yield Finding("device", "warn", f"{ranks} processes would take turns on {cores} core(s)", advice)


def _check_gpu(device: torch.device, utilization: float) -> Finding:
    try:
        card, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        return Finding("device", "fail", f"{device} cannot be used ({reason})", "see what nvidia-smi says of it")
    found = f"{device} is {card.name}, {in_units(free)} free of {in_units(total)}, torch {torch.__version__}"
    if (card.major, card.minor) < _OLDEST_GPU:
        return Finding("device", "warn", f"{found}, and has no bfloat16", "use an Ampere or later, or --dtype float16")
    if free + 2**30 < total * utilization:  # this process's own context takes under 1 GiB
        return Finding(
            "device", "warn", f"{found}: other processes hold the rest", "stop them, or pick another --device"
        )
    return Finding("device", "ok", found)


def _check_triton(device: torch.device) -> Finding:
    try:
        name, warning = kernel_set(device)
    except DisaggError as error:
        return Finding.failure("kernels", error)
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return Finding("kernels", "fail", "Triton needs a C compiler, and none was found", "install gcc, or set CC")
    if warning:
        found, _, advice = warning.rpartition(": ")
        return Finding("kernels", "warn", f"{device} runs {name}: {found}", advice)
    return Finding("kernels", "ok", f"{device} runs {name}, which has a C compiler")
