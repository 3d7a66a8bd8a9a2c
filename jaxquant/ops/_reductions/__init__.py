"""Reductions over axes, and pooling over windows."""
