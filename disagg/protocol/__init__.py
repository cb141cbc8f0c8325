"""Values that cross processes."""
