import os
import signal
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported, as transformers may do
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a card that this torch cannot use would be an error
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and would pass that on to the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
for name in [name for name in os.environ if name.startswith("DISAGG_")]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="Run the chaos and memory tests at their full size.")
    parser.addoption("--checkpoint", help="Compare this model with transformers, in place of the usual real ones.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = set(Path(__file__).with_name("slow.txt").read_text().splitlines())
    for item in items:
        if item.nodeid in slow:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from tests.support.checkpoints import Checkpoints

    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="session")
def drafters(tmp_path_factory):
    from tests.support.drafters import Drafters

    return Drafters(tmp_path_factory.mktemp("drafters"))


@pytest.fixture
def master_port():
    from tests.support.cluster import reserved_port

    with reserved_port() as port:
        yield port
