"""The policies of cache groups, one in each file."""
