"""Loading an endpoint, and simulating a cluster."""
