"""The sending end of a hand-off or a fetch: compute, lease, offer."""
