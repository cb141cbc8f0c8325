"""The receiving end of a hand-off or a fetch: reserve, pull, commit, generate."""
