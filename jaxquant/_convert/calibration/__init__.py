"""`calibrate`, which chooses the scales of a function and judges the model that they give."""
