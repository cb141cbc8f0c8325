"""The decode role: reserve, receive, generate."""
