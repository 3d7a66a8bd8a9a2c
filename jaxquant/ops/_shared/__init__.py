"""Checks, layouts and arithmetic that several families of operators use."""
