"""The choices that users make, for both `calibrate` and `quantize_weights`."""
