"""A worker's tensor-parallel rank other than the first: an engine that follows, and docks for its shard."""

from disagg.engine.ranks.follower import main
from disagg.transfer.tcp import STAGING_BYTES
from disagg.worker.transfers import Docks

if __name__ == "__main__":
    main(lambda engine: Docks(engine).handle, STAGING_BYTES)
