"""Finds attention and the updates of caches in a traced function, and gives them to kernels."""
