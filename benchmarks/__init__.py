"""One command a table. Each measures ours and its baseline in the same run."""
