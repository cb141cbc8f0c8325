"""A worker's tensor-parallel rank other than the first: an engine that follows, and a dock for its shard."""

from disagg.engine.follower import main
from disagg.transfer.dock import Dock
from disagg.transfer.tcp import STAGING_BYTES

if __name__ == "__main__":
    main(lambda engine: Dock(engine.runner.forward.storage, engine.runner.kernels).handle, STAGING_BYTES)
