"""All that conversion knows of masks: before a softmax, applied to a tensor, and their values."""
