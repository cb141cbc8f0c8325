"""What moves blocks between pools. Nothing here knows of requests."""
