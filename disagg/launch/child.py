"""A component under the launcher: `python -m disagg.launch.child ROLE LIFELINE_FD HTTP_FD`.

The lifeline is a socket to the launcher. The child reads its settings from it, and writes to it why a start failed.
It closes when the launcher dies, however that happens, and the child then ends too.
"""

import os
import socket
import sys
import threading
from contextlib import suppress

from disagg.launch.components import RouterSpec, WorkerSpec, run_component


def main(role: str, lifeline_fd: str, http_fd: str) -> None:
    lifeline, http = socket.socket(fileno=int(lifeline_fd)), socket.socket(fileno=int(http_fd))
    for inherited in (lifeline, http):
        inherited.set_inheritable(False)
    if not (line := lifeline.makefile("rb").readline()):
        return

    def follow_launcher() -> None:
        with suppress(OSError):
            lifeline.recv(1)
        os._exit(0)

    threading.Thread(target=follow_launcher, daemon=True).start()
    spec = RouterSpec.model_validate_json(line) if role == "router" else WorkerSpec.model_validate_json(line)
    run_component(spec, http, lambda message: lifeline.sendall(message.encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
