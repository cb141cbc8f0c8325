import pytest
from msgspec.structs import replace

from disagg.protocol.identity import Identity
from tests.support.workers import LAYOUT

OURS = Identity(model="m", weights="w", layouts=(LAYOUT,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"protocol": 99}, "protocol 99, not 1"),
        ({"model": "x"}, "another model"),
        ({"weights": "x"}, "other weights"),
        ({"layouts": (replace(LAYOUT, block_size=32),)}, "block_size 32, not 16: give both the same --block-size"),
        ({"layouts": (replace(LAYOUT, dtype="float16"),)}, "dtype float16, not float32: give both the same --dtype"),
        ({"layouts": (LAYOUT, LAYOUT)}, "2 groups of layers"),
    ],
)
def test_a_mismatch_says_how(change, message):
    assert message in OURS.mismatch(replace(OURS, **change))


def test_another_shard_is_no_mismatch():
    assert OURS.mismatch(replace(OURS, layouts=(replace(LAYOUT, shard=(1, 2)),))) == ""
