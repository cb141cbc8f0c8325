"""Matrix multiplication with quantised weights."""
