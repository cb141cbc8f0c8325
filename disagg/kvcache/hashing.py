"""Block hashes, which are chained, cryptographic and the same in every process."""

import struct
from collections.abc import Iterable
from hashlib import sha256

HASH_BYTES = 32


def chain_root(fingerprint: str, salt: str | None) -> bytes:
    """The start of every chain, which keeps two models or two tenants from sharing a hash."""
    return sha256(f"{fingerprint}\0{salt or ''}".encode(errors="surrogatepass")).digest()


def hints(hashes: Iterable[bytes]) -> list[int]:
    """Shortened hashes, by which a router guesses who holds a prefix. No block is ever reused on a hint alone."""
    return [int.from_bytes(block_hash[:7]) for block_hash in hashes]


def extend_chain(hashes: list[bytes], root: bytes, tokens: list[int], block_size: int, lookahead: int = 0) -> None:
    """Append the hashes of the whole blocks of `tokens` that `hashes` does not cover yet.

    If a block's KV depends on the token after it, `lookahead` is 1. Each block then takes the next block's hash,
    which covers that token.
    """
    parent, covered = (hashes[-1], len(hashes) + lookahead) if hashes else (root, 0)
    layout = f"<{block_size}I"
    for index in range(covered, len(tokens) // block_size):
        parent = sha256(parent + struct.pack(layout, *tokens[index * block_size : (index + 1) * block_size])).digest()
        if index >= lookahead:
            hashes.append(parent)
