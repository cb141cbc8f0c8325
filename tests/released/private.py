"""The only private names that these tests import. When a module moves, change it here."""

from disagg.cli.main import app
from disagg.protocol.messages import decode, encode

__all__ = ["app", "decode", "encode"]
