"""Choosing parameters: from data, from a stream of batches, and by training."""
