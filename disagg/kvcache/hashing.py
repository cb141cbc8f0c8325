"""Block hashes: chained, cryptographic and the same in every process."""

import struct
from collections.abc import Iterable
from hashlib import sha256

from disagg.protocol.paging import Paging


def chain_root(fingerprint: str, salt: str | None) -> bytes:
    """Where every chain starts, so that no two models or tenants share a hash."""
    return sha256(f"{fingerprint}\0{salt or ''}".encode(errors="surrogatepass")).digest()


def hints(hashes: Iterable[bytes]) -> list[int]:
    """Short forms, by which a router guesses who holds a prefix. Nothing is reused on their word."""
    return [int.from_bytes(block_hash[:7]) for block_hash in hashes]


def extend_chain(hashes: list[bytes], root: bytes, tokens: list[int], paging: Paging) -> None:
    """Append the hashes of the blocks that `tokens` determine, and that `hashes` does not cover yet.

    Where the first is spread over `lead` more blocks, those get hashes that follow from its own, and come before it.
    A block that depends on the token after it goes by the next block's hash, which covers that token.
    """
    size, first = paging.size, paging.behind * paging.size
    parent, covered = (hashes[-1], first + paging.tokens_in(len(hashes))) if hashes else (root, 0)
    layout = f"<{size}I"
    for start in range(covered, len(tokens) - size + 1, size):
        parent = sha256(parent + struct.pack(layout, *tokens[start : start + size])).digest()
        if start == first:
            hashes += [sha256(parent + bytes([page])).digest() for page in range(paging.lead)]
        if start >= first:
            hashes.append(parent)
