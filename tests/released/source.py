"""The release's own code, for slow tests that run it beside today's. They need the repository's history."""

import subprocess
from pathlib import Path

RELEASE = "9d14893"


def check_out_release(folder):
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True, check=True
    )
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    return folder
