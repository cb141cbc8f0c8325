"""Block hashes, which are chained, cryptographic and the same in every process."""

import struct
from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256

HASH_BYTES = 32
STATE_SUFFIX = b"state"  # after a block's hash, it makes the key of the recurrent state at that block's end

# A conversation's next turn repeats its tokens, so the hashes of whole strides are remembered. One takes up to 35 KB.
_STRIDE_TOKENS, _MOST_STRIDE_BLOCKS = 4096, 256
_REMEMBERED_STRIDES = 2048


def chain_root(fingerprint: str, salt: str | None) -> bytes:
    """The start of every chain, which keeps two models or two tenants from sharing a hash."""
    return sha256(f"{fingerprint}\0{salt or ''}".encode(errors="surrogatepass")).digest()


def hints(hashes: Iterable[bytes]) -> list[int]:
    """Shortened hashes, by which a router guesses who holds a prefix. No block is ever reused on a hint alone."""
    return [int.from_bytes(block_hash[:7]) for block_hash in hashes]


def is_state(key: bytes) -> bool:
    return len(key) != HASH_BYTES and key.endswith(STATE_SUFFIX)


def split_chain(joined: bytes) -> list[bytes]:
    """The hashes of a chain that was sent end to end."""
    return [joined[start : start + HASH_BYTES] for start in range(0, len(joined) - HASH_BYTES + 1, HASH_BYTES)]


def extend_chain(hashes: list[bytes], root: bytes, tokens: list[int], block_size: int, lookahead: int = 0) -> None:
    """Append the hashes of the whole blocks of `tokens` that `hashes` does not cover yet.

    If a block's KV depends on the token after it, `lookahead` is 1. Each block then takes the next block's hash,
    which covers that token.
    """
    parent, start = (hashes[-1], len(hashes) + lookahead) if hashes else (root, 0)
    stride = min(max(_STRIDE_TOKENS // block_size, 1), _MOST_STRIDE_BLOCKS)
    while start < (end := min(start - start % stride + stride, len(tokens) // block_size)):
        data = struct.pack(f"<{(end - start) * block_size}I", *tokens[start * block_size : end * block_size])
        chain = (_remembered_chain if end - start == stride else _chain)(parent, data, 4 * block_size)
        hashes += chain[max(lookahead - start, 0) :]
        parent, start = chain[-1], end


def _chain(parent: bytes, data: bytes, block_bytes: int) -> list[bytes]:
    return [parent := sha256(parent + data[i : i + block_bytes]).digest() for i in range(0, len(data), block_bytes)]


# The parent covers the salt and every earlier token, so no two tenants share an entry.
_remembered_chain = lru_cache(_REMEMBERED_STRIDES)(_chain)
