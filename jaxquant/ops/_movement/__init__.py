"""Operators that rearrange or resample codes."""
