"""A real redis-server."""

import shutil
import socket
from contextlib import contextmanager

import pytest
import redis

from tests.support.cluster import Process


@contextmanager
def redis_server(folder):
    """Gives its process, with `url` and `client`."""
    if not (program := shutil.which("redis-server")):
        pytest.skip("there is no redis-server on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:  # it cannot pick a port itself
        port = probe.getsockname()[1]
    flags = "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder, "--requirepass", "open-sesame"
    with Process(*flags, command=[program]) as server:
        server.wait_for_log("Ready to accept")
        server.url = f"redis://:open-sesame@127.0.0.1:{port}"
        with redis.Redis.from_url(server.url) as server.client:
            yield server
