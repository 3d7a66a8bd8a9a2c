"""A function's jaxpr as a list of steps. Nothing here knows of quantization."""
