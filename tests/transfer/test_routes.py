import itertools

import pytest
from msgspec.structs import replace

from disagg.transfer.routes import routes_from_peer, routes_from_siblings
from tests.support.workers import LAYOUT


def pool(layout, blocks):
    return [(block, layer, head) for block in blocks for layer in range(layout.layers) for head in layout.own_heads]


@pytest.mark.parametrize(("heads", "degrees"), [(1, (1, 2, 8)), (2, (1, 2, 4, 8)), (8, (1, 2, 4, 8)), (6, (2, 3, 12))])
def test_every_rank_gets_its_heads_and_each_leaves_the_source_once(heads, degrees):
    for ranks in itertools.product(degrees, repeat=2):
        theirs, ours = ([replace(LAYOUT, heads=heads, shard=(rank, n)) for rank in range(n)] for n in ranks)
        sources, targets = (
            [pool(layout, "xab") for layout in theirs],
            [[None] * 3 * layout.block_rows for layout in ours],
        )
        sent = []
        for layout, target in zip(ours, targets, strict=True):
            for route in routes_from_peer(layout, theirs):
                for source_row, row in zip(*route.rows([2, 1], [0, 2], range(2)), strict=True):
                    target[row] = sources[route.source_rank][source_row]
                    sent.append(target[row])
            for route in routes_from_siblings(layout):
                for source_row, row in zip(*route.rows([0, 2], [0, 2], range(2)), strict=True):
                    target[row] = targets[route.source_rank][source_row]
            assert target == pool(layout, "b") + [None] * layout.block_rows + pool(layout, "a")
        assert len(sent) == len(set(sent)) == 2 * 2 * heads
