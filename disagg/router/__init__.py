"""The router: it serves the HTTP APIs, tracks the workers, and places each request on them."""
