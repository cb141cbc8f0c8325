"""The store of a model that mixes windowed and full layers.

Such a model's entries are written one for each cache group. A worker that keeps all layers in one group writes one
entry for all of them. Those are read too, and each group takes its own layers from them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from disagg.kvcache.hashing import HASH_BYTES
from disagg.offload.store import Store
from disagg.protocol.layout import KVLayout


class GroupStore(Store):
    def __init__(self, client: Any, layout: KVLayout, group_layers: Sequence[Sequence[int]]) -> None:
        super().__init__(client, layout)
        self._group_layers, self._num_layers = group_layers, sum(map(len, group_layers))
        self._whole = Store(client, replace(layout, layers=self._num_layers))

    def read(self, hashes: Sequence[bytes]) -> list[NDArray[np.uint8] | None]:
        contents = super().read(hashes)
        absent = [index for index, content in enumerate(contents) if content is None]
        wholes = self._whole.read([hashes[index][:HASH_BYTES] for index in absent]) if absent else []
        for index, whole in zip(absent, wholes, strict=True):
            if whole is not None and len(whole):
                layers = list(self._group_layers[int.from_bytes(hashes[index][HASH_BYTES:])])
                contents[index] = np.resize(whole.reshape(self._num_layers, -1)[layers], self._block_bytes)  # padded
        return contents

    def find(self, hashes: Sequence[bytes]) -> list[bool]:
        wholes = self._whole.find([key[:HASH_BYTES] for key in hashes])
        return [own or whole for own, whole in zip(super().find(hashes), wholes, strict=True)]

    def forget(self, hashes: Sequence[bytes]) -> None:
        super().forget(hashes)
        self._whole.forget([key[:HASH_BYTES] for key in hashes])
