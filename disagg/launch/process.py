"""Setting up this process for a command's work."""

import os
import resource
import signal
import threading
from contextlib import suppress


def raise_file_limit() -> int:
    """A stream is a file, and the usual soft limit is 1,024. Gives the limit that now holds."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def follow_parent() -> None:
    """For a process of a pool. Ctrl-C is the parent's to handle, and its death ends this one too."""
    from multiprocessing import parent_process

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
