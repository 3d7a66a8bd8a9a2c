"""Turns a float function into a Model: calibrate, simulate, convert and report."""
