"""The OpenAI API, membership, placement and one request's life."""
