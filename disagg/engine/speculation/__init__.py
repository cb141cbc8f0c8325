"""Speculative decoding. A proposer guesses, the runner samples at every guess, and the guesses that agree are kept."""
