import functools

import pytest

from tests.released.models import write_checkpoint


@pytest.fixture(scope="session")
def fixed_checkpoints(tmp_path_factory):
    return functools.cache(functools.partial(write_checkpoint, parent=tmp_path_factory.mktemp("released")))
