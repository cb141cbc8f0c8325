import hashlib
import random
import struct

import pytest

from disagg.kvcache.blocks import BlockPool
from disagg.kvcache.hashing import chain_root, extend_chain


def cache_chain(pool, names):
    blocks = pool.take(len(names))
    for block, name in zip(blocks, names, strict=True):
        pool.publish(block, name)
    pool.give_back(blocks)
    return blocks


def test_the_oldest_chain_is_evicted_first_and_from_its_end():
    pool = BlockPool(5)
    old, new = cache_chain(pool, [b"a", b"b", b"c"]), cache_chain(pool, [b"x", b"y"])
    pool.take(2)
    assert pool.longest_prefix([b"a", b"b", b"c"]) == old[:1]
    assert pool.longest_prefix([b"x", b"y"]) == new


def test_taking_is_all_or_nothing_and_does_not_count_the_hit_as_room():
    pool = BlockPool(4)
    hit = cache_chain(pool, [b"a", b"b"])
    assert pool.take(3, shared=hit) is None
    assert (pool.num_free, pool.num_cached, pool.num_held) == (2, 2, 0)
    assert sorted(pool.take(2, shared=hit)) == [0, 1, 2, 3]


def test_a_shared_block_stays_held_until_its_last_holder_leaves():
    pool = BlockPool(2)
    hit = cache_chain(pool, [b"a"])
    first, second = pool.take(0, shared=hit), pool.take(0, shared=hit)
    pool.give_back(first)
    assert pool.num_held == 1
    pool.give_back(second)
    assert (pool.num_held, pool.num_cached) == (0, 1)


def chain(tokens, fingerprint="model", salt=None):
    extend_chain(hashes := [], chain_root(fingerprint, salt), tokens, 2)
    return hashes


def test_hashes_are_a_sha256_chain_over_full_blocks():
    first = hashlib.sha256(hashlib.sha256(b"model\0").digest() + struct.pack("<2I", 1, 2)).digest()
    assert chain([1, 2, 3, 4, 5]) == [first, hashlib.sha256(first + struct.pack("<2I", 3, 4)).digest()]


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("size", [1, 5, 16, 1024])
def test_a_long_chain_is_the_same_whether_it_is_new_remembered_or_extended(size, lookahead):
    tokens, root, expected = random.Random(size).choices(range(2**17), k=13_000), chain_root("model", None), []
    for start in range(0, len(tokens) - size + 1, size):
        block = b"".join(token.to_bytes(4, "little") for token in tokens[start : start + size])
        expected.append(hashlib.sha256((expected[-1] if expected else root) + block).digest())
    for ends in ([13_000], [13_000], [size, 700, 4096, 9001, 13_000]):
        hashes = []
        for end in ends:
            extend_chain(hashes, root, tokens[:end], size, lookahead)
        assert hashes == expected[lookahead:]


def test_no_hash_is_shared_across_prefixes_models_or_tenants():
    chains = [chain([1, 2, 3, 4]), chain([9, 2, 3, 4]), chain([1, 2, 3, 4], "other"), chain([1, 2, 3, 4], salt="t")]
    assert len({block_hash for hashes in chains for block_hash in hashes}) == 8
