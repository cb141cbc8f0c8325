"""Loading a model, sizing its pool and warming it up."""
