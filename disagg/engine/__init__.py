"""The scheduler, the runner and what they need to turn sequences into tokens."""
