"""One file for each family of models, the layers that they share, and weight loading."""
