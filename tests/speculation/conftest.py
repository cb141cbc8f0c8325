import pytest


@pytest.fixture(scope="session")
def drafters(tmp_path_factory):
    from tests.support.drafters import Drafters

    return Drafters(tmp_path_factory.mktemp("drafters"))
