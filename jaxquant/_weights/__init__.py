"""Packed weights for any function: `quantize_weights` and `dynamic`."""
