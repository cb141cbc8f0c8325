"""A TCP relay on loopback that can damage what comes back through it."""

import socket
import threading
from contextlib import suppress

from msgspec.structs import replace


def by_way_of(relay, export):
    """The export, offering TCP alone, at the relay's port."""
    return replace(export, addresses={"tcp": b"%d:%b" % (relay.port, export.addresses["tcp"].partition(b":")[2])})


def tcp_port(export):
    return int(export.addresses["tcp"].partition(b":")[0])


class Relay:
    """`fault` is None, "flip", "cut" or "stall", and strikes in the middle of a payload."""

    def __init__(self, port):
        self.fault = None
        self._target, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self._over = threading.Event()
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._over.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_reply):
        with suppress(OSError):
            while data := bytearray(source.recv(2**16)):
                fault = self.fault if is_reply and len(data) > 64 else None  # not a greeting or a header
                data[-1] ^= fault == "flip"
                sink.sendall(data[:-5] if fault in ("cut", "stall") else data)
                if fault in ("cut", "stall"):
                    self._over.wait(60 if fault == "stall" else 0)
                    break
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
