"""Speculative decoding. A proposer guesses, the runner samples at every guess, and the scheduler keeps what agrees."""
