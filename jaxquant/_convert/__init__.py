"""From a float function to a Model: calibrate, simulate, convert and report."""
