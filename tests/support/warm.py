"""Processes that fork from one which has imported torch and transformers, and so start in a second and not in eight."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "transformers.models.auto.tokenization_auto", "aiohttp.web", "pytest"])


class Forked:
    """As much of `Popen` as tests use, for a command of the form `python -m MODULE ...`."""

    def __init__(self, command, log, env, cwd):
        assert command[:2] == [sys.executable, "-m"]
        self._process = _CONTEXT.Process(target=_become, args=(command[2:], log, env, cwd))
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _become(arguments, log, env, cwd):
    import torch
    import transformers

    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(file, stream)
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # What these two would have read from the environment as they were imported.
    torch.set_num_threads(int(env.get("OMP_NUM_THREADS", torch.get_num_threads())))
    transformers.logging.set_verbosity_error()
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
