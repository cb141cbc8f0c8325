"""Setting up this process for a command's work."""

import os
import resource
import signal
import threading
from contextlib import suppress


def raise_file_limit() -> int:
    """Raise the limit on open files as far as allowed, and return it. The usual 1,024 is too few for many streams."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def follow_parent() -> None:
    """Make a pool's process ignore Ctrl-C, which its parent handles, and end when that parent dies."""
    from multiprocessing import parent_process

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
