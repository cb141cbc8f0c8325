"""A worker's tensor-parallel rank other than the first: an engine that follows, and a dock for its shard."""

from disagg.engine.follower import main
from disagg.transfer.dock import Dock
from disagg.transfer.staging import staging_bytes

if __name__ == "__main__":
    main(lambda engine: Dock(engine.runner.forward.storage, engine.runner.kernels).handle, staging_bytes)
