import json
import os
import subprocess
import sys

import pytest

from tests.support.devices import ON_GPU

H100_SHARED_BYTES = 227 * 1024


@pytest.mark.skipif(ON_GPU, reason="here the other tests run the real binaries")
def test_kernels_build_for_an_h100_and_fit_its_shared_memory(request):
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.crosscompile"]
    result = subprocess.run(command, env=env, cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout)
    assert {"_decode", "_prefill", "_grouped_product", "_sample", "_pack"} <= {name for name, _ in kernels}
    assert [name for name, shared in kernels if shared > H100_SHARED_BYTES] == []
