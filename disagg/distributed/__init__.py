"""Collectives and sharding for the ranks of one worker."""
