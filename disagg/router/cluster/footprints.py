"""How full each worker's cache would be if the cluster's caches were one LRU.

Each worker evicts on its own. One that is given more than its share of long conversations forgets them while the others
still keep ones that ended long ago. Load does not show that, since a conversation is idle most of the time.
"""

from collections import OrderedDict
from collections.abc import Collection

from disagg.router.cluster.prefixes import HashChains
from disagg.router.cluster.views import WorkerView

_PAGE_TOKENS = 4096
_MOST_PAGES = 2**17


class Footprints:
    def __init__(self) -> None:
        self._pages: OrderedDict[int, WorkerView] = OrderedDict()  # by the hint of its last block: where it last ran

    def on_started(self, worker: WorkerView, chains: HashChains, workers: Collection[WorkerView]) -> None:
        pages, blocks = self._pages, max(_PAGE_TOKENS // worker.block_size, 1)
        if not (hints := worker.chain(chains).hints[blocks - 1 :: blocks]):
            return
        for hint in hints:
            if last := pages.pop(hint, None):
                last.fill -= _PAGE_TOKENS / last.cache_tokens
            pages[hint] = worker
        worker.fill += len(hints) * _PAGE_TOKENS / worker.cache_tokens
        most = min(sum([each.cache_tokens for each in workers if each.role == "decode"]) / _PAGE_TOKENS, _MOST_PAGES)
        while len(pages) > most:
            last = pages.popitem(last=False)[1]
            last.fill -= _PAGE_TOKENS / last.cache_tokens
