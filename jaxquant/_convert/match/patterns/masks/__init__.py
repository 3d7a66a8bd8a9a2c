"""This package handles masks: attention masks, masks applied to a tensor, and fill values."""
