"""Whether the ports are free, and enough connections may be open."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import psutil

from disagg.cli.doctor.finding import Finding
from disagg.config.errors import DisaggError
from disagg.launch.process import raise_file_limit
from disagg.net.listen import authority, listen

_FEW_FILES = 8192  # twice the router's usual queue


def check_ports(host: str, ports: list[tuple[str, int]]) -> Iterator[Finding]:
    """Check each flag's port. All are held open together, so that two flags cannot name the same one."""
    with ExitStack() as held:
        taken: dict[int, str] = {}
        for flag, port in ports:
            if port in taken:
                yield Finding("ports", "fail", f"{taken[port]} and {flag} both take port {port}", "change one of them")
                continue
            if port >= 2**16:
                yield Finding("ports", "fail", f"a rank would need port {port}, past the last", f"lower {flag}")
                continue
            try:
                held.enter_context(listen(host, port, flag))
            except DisaggError as error:
                if getattr(error.__context__, "errno", None) == errno.EADDRINUSE and (holder := _holder(port)):
                    found = f"port {port} on {host} is already in use, by {holder}"
                    yield Finding("ports", "fail", found, f"stop it, or change {flag}")
                else:
                    yield Finding.failure("ports", error)
            else:
                taken[port] = flag
                found = f"{authority(host, port)} is free" if port else f"the system has a free port on {host}"
                yield Finding("ports", "ok", f"{found}, for {flag}")
    if 0 <= (files := raise_file_limit()) < _FEW_FILES:
        found = f"a process may open {files:,} files, and each stream takes one"
        yield Finding("ports", "warn", found, f"raise the hard limit (ulimit -Hn) to {_FEW_FILES} or more")


def _holder(port: int) -> str | None:
    with suppress(psutil.Error):  # other users' processes are hidden
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.pid and connection.laddr[1:] == (port,):
                return f"{psutil.Process(connection.pid).name()} (pid {connection.pid})"
    return None
