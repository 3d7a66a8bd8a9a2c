"""Searches for the cheapest changes to an 8-bit model that make it accurate."""
