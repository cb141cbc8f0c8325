"""Block hashes: chained, cryptographic and the same in every process."""

import struct
from collections.abc import Iterable
from hashlib import sha256


def chain_root(fingerprint: str, salt: str | None) -> bytes:
    """Where every chain starts, so that no two models or tenants share a hash."""
    return sha256(f"{fingerprint}\0{salt or ''}".encode(errors="surrogatepass")).digest()


def hints(hashes: Iterable[bytes]) -> list[int]:
    """Short forms, by which a router guesses who holds a prefix. Nothing is reused on their word."""
    return [int.from_bytes(block_hash[:7]) for block_hash in hashes]


def extend_chain(hashes: list[bytes], root: bytes, tokens: list[int], block_size: int, lead: int = 0) -> None:
    """Append the hashes of the full blocks of `tokens` that `hashes` does not cover yet.

    Where the first is spread over `lead` more blocks, those get hashes that follow from its own, and come before it.
    """
    parent = hashes[-1] if hashes else root
    layout = f"<{block_size}I"
    for start in range(max(len(hashes) - lead, 0) * block_size, len(tokens) - block_size + 1, block_size):
        parent = sha256(parent + struct.pack(layout, *tokens[start : start + block_size])).digest()
        if not start:
            hashes += [sha256(parent + bytes([page])).digest() for page in range(lead)]
        hashes.append(parent)
