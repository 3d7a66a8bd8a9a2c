"""Attention on floats and on quantized caches."""
