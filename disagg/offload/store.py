"""KV blocks in Valkey or Redis.

key     disagg:LAYOUT:HASH     LAYOUT is a digest of the KVLayout, shard and all; HASH covers the model and the salt
value   "DKV", the format's version in a byte, XXH3-128 of the key and the block, and the block
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from disagg.config.errors import DisaggError
from disagg.protocol.layout import KVLayout
from disagg.transfer.interface import TransferError

FORMAT_VERSION = 1
LIFETIME_S = 24 * 3600  # so that a server with no eviction policy does not stay full

_MARK = b"DKV" + bytes([FORMAT_VERSION])
_HEADER_BYTES = len(_MARK) + 16
_TIMEOUT_S = 3.0


def open_client(url: str) -> Any:
    """Check the URL, and return a client that connects when it is first used."""
    try:
        from redis import Redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry
    except ImportError:
        raise DisaggError("--kv-store needs a client: pip install 'disagg[store]'") from None
    try:
        options = {"socket_timeout": _TIMEOUT_S, "socket_connect_timeout": _TIMEOUT_S, "retry": Retry(NoBackoff(), 0)}
        client = Redis.from_url(re.sub("^valkey", "redis", url), **options)
        client.connection_pool.make_connection()  # which is what checks the URL's options
    except (ValueError, TypeError):  # whose message may quote the password
        raise DisaggError(
            "--kv-store must be like redis://[USER:PASSWORD@]HOST[:PORT][/DB], rediss:// or unix://"
        ) from None
    return client


class Store:
    """The entries of one layout. Its calls block, and raise `TransferError`."""

    def __init__(self, client: Any, layout: KVLayout) -> None:
        self._client, self._block_bytes = client, layout.block_bytes
        # Fields at their defaults are left out, so that a later release may add one and still find these keys.
        self._prefix = f"disagg:{sha256(msgspec.json.encode(layout, order='sorted')).hexdigest()[:16]}:".encode()

    def put(self, hashes: Sequence[bytes], blocks: Sequence[NDArray[np.uint8]]) -> None:
        with _reporting(), self._client.pipeline(transaction=False) as batch:
            for key, block in zip(self._keys(hashes), blocks, strict=True):
                batch.set(key, b"".join([_header(key, block.data), block.data]), ex=LIFETIME_S)
            batch.execute()

    def get(self, hashes: Sequence[bytes], blocks: Sequence[NDArray[np.uint8]]) -> tuple[int, bool]:
        """Fill in the leading blocks that are there. Return their number, and whether the next one was damaged."""
        for count, (content, block) in enumerate(zip(self.read(hashes), blocks, strict=True)):
            if content is None or not len(content):
                return count, content is not None
            block[:] = content
        return len(hashes), False

    def read(self, hashes: Sequence[bytes]) -> list[NDArray[np.uint8] | None]:
        """The bytes of each block. One that is absent is None, and one that is damaged is empty."""
        with _reporting():
            values = self._client.mget(keys := self._keys(hashes))
        return [None if value is None else self._content(key, value) for key, value in zip(keys, values, strict=True)]

    def find(self, hashes: Sequence[bytes]) -> list[bool]:
        with _reporting(), self._client.pipeline(transaction=False) as batch:
            for key in self._keys(hashes):
                batch.exists(key)
            return list(map(bool, batch.execute()))

    def forget(self, hashes: Sequence[bytes]) -> None:
        with _reporting():
            self._client.unlink(*self._keys(hashes))

    def _content(self, key: bytes, value: bytes) -> NDArray[np.uint8]:
        content = memoryview(value)[_HEADER_BYTES:]
        is_sound = len(content) == self._block_bytes and value[:_HEADER_BYTES] == _header(key, content)
        return np.frombuffer(content if is_sound else b"", np.uint8)

    def _keys(self, hashes: Sequence[bytes]) -> list[bytes]:
        return [self._prefix + block_hash.hex().encode() for block_hash in hashes]


def _header(key: bytes, block: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(key)
    checksum.update(block)
    return _MARK + checksum.digest()


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors for a batch quote its commands, values and all
        raise TransferError(str(error).rpartition("caused error: ")[2][:200] or type(error).__name__) from None
