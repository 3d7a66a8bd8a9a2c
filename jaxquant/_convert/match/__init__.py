"""The first pass, which turns the equations of a function into the nodes of a graph."""
