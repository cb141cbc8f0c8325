"""Routing tokens to experts, and the experts' grouped GEMMs."""
