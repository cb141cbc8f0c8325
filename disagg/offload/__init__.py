"""The tiers below the pool: host memory and the shared store."""
