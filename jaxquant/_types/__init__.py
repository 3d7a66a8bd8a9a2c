"""Quantized types, their parameters and arrays, and the checks on what users pass."""
