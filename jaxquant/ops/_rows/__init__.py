"""Softmax and normalization, which work along the last axis."""
