"""The image that the Dockerfile builds, as its own user, with a read-only root."""

import json

from tests.k8s.release import IMAGE, inside

# Triton builds a C module and a kernel's launcher in this way, and keeps them in its cache.
CHECK = """
import json, os, pathlib, disagg
from triton.runtime.build import compile_module_from_src

source = '''
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "probe", "compiled"};
PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&module); }
'''
module = compile_module_from_src(source, "probe")
home = pathlib.Path(os.environ["HF_HOME"])
home.mkdir()
print(json.dumps({
    "uid": os.getuid(),
    "read_only": bool(os.statvfs("/").f_flag & os.ST_RDONLY),
    "module": module.__doc__,
    "cached": [path.parts[1:3] for path in pathlib.Path("/cache").rglob("probe*.so")],
}))
"""


def test_triton_compiles_in_the_image_without_root_or_a_writable_root(lab):
    folders = "cache", "tmp"
    container = {
        "name": "check",
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["python", "-c", CHECK],
        "securityContext": {"readOnlyRootFilesystem": True, "runAsNonRoot": True},
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in folders],
    }
    spec = {"containers": [container], "volumes": [{"name": name, "emptyDir": {}} for name in folders]}
    inside("kubectl", "run", "check", "--image", IMAGE, "--restart", "Never", "--overrides", json.dumps({"spec": spec}))
    try:
        ended = "jsonpath={.status.containerStatuses[0].state.terminated.reason}"
        inside("kubectl", "wait", "pod/check", "--for", ended, "--timeout", "3m")
        log = inside("kubectl", "logs", "check")
    finally:
        inside("kubectl", "delete", "pod", "check")
    assert "Traceback" not in log, log
    assert json.loads(log) == {"uid": 1000, "read_only": True, "module": "compiled", "cached": [["cache", "triton"]]}
