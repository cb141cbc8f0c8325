"""Paged attention for GQA and MLA, and the KV write."""
