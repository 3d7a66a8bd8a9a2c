"""Finds the layers in a float function's jaxpr."""
