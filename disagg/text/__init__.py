"""Chat templates, tokenising, streaming detokenising and stop strings."""
