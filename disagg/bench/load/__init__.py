"""Generating load for an endpoint, from traces or made-up requests."""
