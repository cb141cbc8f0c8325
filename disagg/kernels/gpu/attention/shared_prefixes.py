"""Finds the prefixes that a step's decodes share, for cascade attention. This runs on the host.

Two sequences have the same block only if the prefix cache gave it to both, and then they agree on every token before
it too. So it is enough to compare one block in every few hundred tokens.
"""

from itertools import pairwise

import numpy as np

from disagg.kernels.interface import SharedPrefix, Spans
from disagg.protocol.layout import KVLayout

MAX_LEVELS = 4  # of prefixes within prefixes, such as a conversation's `n` choices after a common system prompt

_STRIDE = 256  # tokens. A shared prefix is a multiple of this, and so of every tile of keys
# Of one layer's KV. A step that would save less is quicker without the prefill kernel.
_MIN_SAVED_BYTES = 2**25


def find_shared_prefixes(spans: Spans, layout: KVLayout, tile_tokens: int, reads_per_tile: int) -> list[SharedPrefix]:
    """A prefill tile serves `tile_tokens` decodes, and takes as long as `reads_per_tile` decodes would alone."""
    count = spans.num_decodes
    min_saved = _MIN_SAVED_BYTES * layout.block_size // (len(layout.own_heads) * layout.row_bytes * _STRIDE)
    lengths = spans.starts[:count] // _STRIDE
    if count < 2 or lengths.sum() - lengths.max() < max(min_saved, 1):
        return []
    columns = layout.extra_blocks + (np.arange(1, lengths.max() + 1) * _STRIDE - 1) // layout.block_size
    indices = spans.request_indices[:count]
    firsts = spans.block_tables[indices[lengths > 0], columns[0]]
    if len(set(firsts.tolist())) == len(firsts):
        return []
    # Past its end, each row gets numbers that no other row has.
    blocks = spans.block_tables[indices[:, None], columns]
    blocks = np.where(np.arange(len(columns)) < lengths[:, None], blocks, ~np.arange(count, dtype=np.int32)[:, None])
    # Sorting the rows as bytes makes neighbours of all that share a prefix.
    order = np.ascontiguousarray(blocks).view(f"V{blocks[0].nbytes}").ravel().argsort(kind="stable")
    common = np.logical_and.accumulate(blocks[order[1:]] == blocks[order[:-1]], axis=1).sum(axis=1)

    prefixes, total_saved = [], 0
    groups = [(0, count, 0, 0)]  # a range of `order`, the strides that earlier prefixes cover, and their number
    while groups:
        low, high, first, level = groups.pop()
        end, members = int(common[low : high - 1].min()), high - low
        saved = (members - reads_per_tile * -(-members // tile_tokens)) * (end - first)
        if saved > min_saved // 16:
            prefixes.append(SharedPrefix(order[low:high], first * _STRIDE, end * _STRIDE))
            first, level, total_saved = end, level + 1, total_saved + saved
        if level < MAX_LEVELS:
            cuts = [low, *(low + 1 + np.flatnonzero(common[low : high - 1] == end)).tolist(), high]
            groups += [(a, b, first, level) for a, b in pairwise(cuts) if b - a > reads_per_tile]
    return prefixes if total_saved >= min_saved else []
