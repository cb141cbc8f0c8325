"""A worker's tensor-parallel ranks, and how the first one drives the others."""
