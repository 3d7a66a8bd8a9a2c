"""What `quantize_weights` learns from batches: compensated codes, and where to spend bits."""
