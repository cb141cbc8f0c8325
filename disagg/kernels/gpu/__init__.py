"""The Triton kernels. `ops` lists those that models call."""
