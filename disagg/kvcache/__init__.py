"""The KV cache: its layout, block hashes, the block pool, and the manager with a policy for each cache group."""
