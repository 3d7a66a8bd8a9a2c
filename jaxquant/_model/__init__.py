"""The integer graph, and the way to it from a float function."""
