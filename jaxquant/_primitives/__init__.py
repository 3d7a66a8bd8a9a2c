"""The primitives: each file holds a public function and its jnp definition."""
