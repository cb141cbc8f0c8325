"""Reading a checkpoint's config and weights."""
