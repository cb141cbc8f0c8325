"""`make test-gpu` runs these side by side on one card, since most of their time goes to compiling kernels."""

import gc
import os
import tempfile

import pytest
import torch

from disagg.engine.startup.meters import usable_cores
from tests.support.devices import ON_GPU

GIB_A_TEST = 12  # with 7, eleven tests at once have run out of an 80 GB card's memory


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    return max(min(usable_cores(), torch.cuda.mem_get_info()[0] // (GIB_A_TEST * 2**30)), 1) if ON_GPU else 0


@pytest.fixture(autouse=True)
def on_a_shared_card(tmp_path, monkeypatch):
    """Engines start in turn, under a lock in TMPDIR, to measure their memory. These are given their pools' sizes."""
    if not ON_GPU:
        pytest.skip("needs a GPU")
    if "PYTEST_XDIST_WORKER" in os.environ:
        monkeypatch.setenv("TMPDIR", str(tmp_path))
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    gc.collect()
    torch.cuda.empty_cache()
