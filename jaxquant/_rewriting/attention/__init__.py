"""Recognises attention by its structure, and replaces it with the primitive."""
