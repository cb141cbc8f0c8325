"""Installed outside the checkout, it serves. Its dependencies are this environment's."""

import shutil
import subprocess
import sys

import pytest

from tests.support.cluster import SMALL, serve


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_serves(origin, checkpoints, tmp_path, request):
    root, source, site = request.config.rootpath, tmp_path / "source", tmp_path / "site"
    shutil.copytree(root / "disagg", source / "disagg")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(root / name, source)
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
        (package,) = (source / "dist").glob("*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
        ):
            run("git", *words, cwd=source)
        package = f"git+file://{source}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        package,
    )
    shutil.rmtree(source)
    options = {
        "command": [site / "bin" / "disagg"],
        "env": {"PYTHONPATH": str(site), "PYTHONVERBOSE": "1"},
        "cwd": tmp_path,
    }
    with serve(checkpoints("llama"), "--remote-prefill", "always", *SMALL, **options) as cluster:
        assert "x-disagg-prefill" in cluster.post("text").raise_for_status().headers
        assert str(site / "disagg" / "decode") in cluster.process.log
        assert str(root / "disagg") not in cluster.process.log
