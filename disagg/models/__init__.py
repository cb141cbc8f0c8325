"""One file a family, the layers that they share, and weight loading."""
