"""`quantize_cache`, and what the interpreter does with a quantized cache."""
