"""The prefill role: compute, lease, ship."""
