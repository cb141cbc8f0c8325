"""Attention over quantised KV, and writing it."""
