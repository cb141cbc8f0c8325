"""Which GPUs there are, and which of them a worker's ranks take. The launcher uses this without importing torch."""

import os
from pathlib import Path

from disagg.config.errors import DisaggError

DEVICE_FILES = Path("/dev")
_WSL_DRIVER = Path("/usr/lib/wsl/lib/libcuda.so.1")
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA release


def has_nvidia_gpu() -> bool:
    """Whether this process was given one, whatever torch makes of it. An empty CUDA_VISIBLE_DEVICES declines it."""
    declined = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not declined and ((DEVICE_FILES / "nvidiactl").exists() or _WSL_DRIVER.exists())


def installed_gpus() -> int:
    """All that this machine or container has, also those that CUDA_VISIBLE_DEVICES leaves to other processes."""
    return len(list(DEVICE_FILES.glob("nvidia[0-9]*")))


def count_gpus(device: str) -> int:
    """The GPUs that `--device` may use. One that torch cannot use is an error, since a CPU would be far slower."""
    if device == "cpu":
        return 0
    import torch

    if torch.cuda.is_available():
        return torch.cuda.device_count()
    if not has_nvidia_gpu():
        return 0
    reason, advice = "it is a build without CUDA", "install a CUDA build of torch"
    if cuda := torch.version.cuda:
        reason = "it sees no GPU"
        try:
            torch.cuda.init()
        except RuntimeError as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
        driver = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
        needed = f"driver {driver} or later" if driver else "a driver that is as new"
        advice = f"check nvidia-smi and CUDA_VISIBLE_DEVICES (this torch has CUDA {cuda}, which needs {needed})"
    raise DisaggError(
        f"this machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it ({reason}): "
        f"{advice}, or pass --device cpu"
    )


def named_gpus(device: str, ranks: int) -> list[int]:
    """Each rank's GPU. `cuda:2` gives them that GPU and those after it, and `cuda:0,0` lists one for each."""
    listed = [int(index) for index in (device.partition(":")[2] or "0").split(",")]
    if len(listed) == 1:
        return list(range(listed[0], listed[0] + ranks))
    if len(listed) < ranks:
        raise DisaggError(f"--device {device} lists {len(listed)} GPUs for {ranks} ranks: list one for each rank")
    return listed[:ranks]
