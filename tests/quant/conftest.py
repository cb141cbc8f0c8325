import pytest

from tests.quant import folders, packers


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")

    def save(family):
        if not (root / family).exists():
            folders.save_plain(family, root / family)
        return root / family

    return save


@pytest.fixture(scope="session")
def quantized(plain, tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")

    def write(family, name):
        folder = root / family / name
        return folder if folder.exists() else packers.write(plain(family), folder, name)

    return write
