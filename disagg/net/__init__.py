"""Sockets and servers, which routers and workers share."""
