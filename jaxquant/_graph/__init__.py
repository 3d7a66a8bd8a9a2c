"""A Model: its layers and their kinds, its signature, its storage, and passes over it."""
