"""The tiers below the pool: host memory, a disk and the shared store."""
