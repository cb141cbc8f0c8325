"""Listening sockets, opened before anything slow so that a taken port is known at once."""

import errno
import os
import socket

from disagg.config.errors import DisaggError


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_authority(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise DisaggError(f"{text!r} is not an address: give HOST:PORT")
    return host.strip("[]"), int(port)


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise DisaggError(
                f"port {port} on {host} is already in use: stop what holds it, or change {flag}"
            ) from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise DisaggError(f"cannot listen on {authority(host, port)} ({reason}): check --host and {flag}") from None
