"""A function's jaxpr as a list of equations. Nothing here knows of quantization."""
