"""Triton kernels, and the reference kernels in plain torch that run on a CPU and that tests compare them with."""
