"""Triton kernels, and their plain-torch twins: the CPU path and the test oracle."""
