"""This package is the first pass: it turns the equations of a function into nodes of a graph."""
