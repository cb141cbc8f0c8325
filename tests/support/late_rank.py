"""A worker's rank other than the first, which is late to write KV in a pass that does not attend."""

import runpy
import time


def late(write):
    def late_write(self, x, cache, metadata):
        if metadata.plan is None:
            time.sleep(0.05)
        return write(self, x, cache, metadata)

    return late_write


if __name__ == "__main__":
    from disagg.models.deepseek import LatentAttention
    from disagg.models.layers.attention import GroupedAttention

    for attention in (GroupedAttention, LatentAttention):
        attention.write = late(attention.write)
    runpy.run_module("disagg.worker.follower", run_name="__main__")
