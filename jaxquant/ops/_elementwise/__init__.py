"""Activations, and operators on two arrays that broadcast."""
