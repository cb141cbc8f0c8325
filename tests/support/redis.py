"""A real redis-server."""

import shutil
from contextlib import contextmanager

import pytest
import redis

from tests.support.cluster import Process, reserved_port


@contextmanager
def redis_server(folder):
    """Gives its process, with `url` and `client`."""
    if not (program := shutil.which("redis-server")):
        pytest.skip("there is no redis-server on PATH")
    flags = "--bind", "127.0.0.1", "--save", "", "--dir", folder, "--requirepass", "open-sesame"
    with reserved_port() as port, Process(*flags, "--port", port, command=[program]) as server:
        server.wait_for_log("Ready to accept")
        server.url = f"redis://:open-sesame@127.0.0.1:{port}"
        with redis.Redis.from_url(server.url) as server.client:
            yield server
