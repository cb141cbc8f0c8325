"""What a worker makes of a machine's GPUs. The device files and torch's answers are stand-ins."""

from dataclasses import replace

import pytest
import torch

from disagg import LLM
from disagg.cli.doctor.cluster import Cluster
from disagg.cli.doctor.report import run_doctor
from disagg.config.errors import DisaggError
from disagg.config.settings import ClusterSettings, EngineSettings, ListenSettings, RouterSettings, WorkerSettings
from disagg.engine.startup import gpus, meters
from disagg.engine.startup.build import pick_devices
from disagg.launch.components import WorkerSpec
from disagg.launch.launcher import launch
from tests.support.devices import triton_kernels

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."


@pytest.fixture
def unusable_gpus(tmp_path, monkeypatch):
    for name in ("nvidiactl", "nvidia-uvm", "nvidia-modeset", *(f"nvidia{index}" for index in range(8))):
        (tmp_path / name).touch()

    def init():
        raise RuntimeError(TOO_OLD)

    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_a_driver_that_is_too_old_is_an_error_that_offers_the_cpu(unusable_gpus, checkpoints):
    with pytest.raises(DisaggError, match=r"too old \(found version 12040\)\): .*driver 580.*or pass --device cpu$"):
        LLM(checkpoints("llama"))


def test_a_torch_without_cuda_beside_a_gpu_is_an_error_in_the_launcher(unusable_gpus, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr("disagg.launch.launcher.start_logging", lambda *_: None)
    cluster = ClusterSettings()
    spec = WorkerSpec(role="decode", model="model", engine=EngineSettings(), settings=WorkerSettings(), cluster=cluster)
    with pytest.raises(DisaggError, match=r"install a CUDA build of torch, or pass --device cpu$"):
        launch([spec], ListenSettings(port=0), None, RouterSettings(), cluster)


def test_doctor_fails_on_a_gpu_that_torch_cannot_use(unusable_gpus, capsys):
    assert not run_doctor(None, Cluster(EngineSettings(), 1, 1), ListenSettings(port=0), 0, 0, "auto", as_json=True)
    assert "driver 580 or later), or pass --device cpu" in capsys.readouterr().out


def test_the_cpu_serves_beside_an_unusable_gpu_when_that_is_asked_for(unusable_gpus, monkeypatch):
    assert pick_devices("cpu", 1) == [torch.device("cpu")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_devices("auto", 1) == [torch.device("cpu")]


def test_the_host_tier_counts_the_gpus_that_cuda_visible_devices_hides(unusable_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert meters.gpus_of_machine() == 8


def test_ranks_take_the_gpus_from_the_named_one_on_or_else_those_listed():
    assert [gpus.named_gpus(name, 2) for name in ("auto", "cuda:2", "cuda:0,0", "cuda:3,1,2")] == [
        [0, 1],
        [2, 3],
        [0, 0],
        [3, 1],
    ]
    with pytest.raises(DisaggError, match="lists 2 GPUs for 4 ranks"):
        gpus.named_gpus("cuda:0,1", 4)
    with pytest.raises(DisaggError, match="--device cuda:0,: give auto"):
        EngineSettings.parse(device="cuda:0,")


@pytest.mark.parametrize(
    ("capability", "release", "name", "warns"),
    [
        *(((9, 0), release, "Hopper", False) for release in ("3.6.0", "3.7.1", "3.8.0", "3.9.0")),
        ((9, 0), "3.10.0", "portable", True),
        ((8, 0), "3.10.0", "portable", False),
    ],
)
def test_the_kernel_set_is_named_with_a_warning_if_it_is_the_slower_one(monkeypatch, capability, release, name, warns):
    triton_kernels()  # which skips the test where there is no Triton
    from disagg.kernels.gpu import hardware

    monkeypatch.setattr(hardware, "hardware", lambda device: replace(hardware.STAND_IN, capability=capability))
    monkeypatch.setattr("triton.__version__", release)
    found, warning = hardware.kernel_set(torch.device("cuda", 0))
    assert (found, bool(warning)) == (f"the {name} kernels, on Triton {release}", warns)
