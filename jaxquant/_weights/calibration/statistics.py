"""Estimates the Hessian of a matrix's error from the rows that multiply it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# This share of the rows' mean power is added to each depth, as in the GPTQ paper.
_DAMPING = 0.01
# Correlations in a sample are partly chance or peculiar to its domain, and codes that rely on them
# do worse on other data. So each depth also gets noise of a share of its own power. That share is
# so many times the depth over the number of rows, within these bounds.
_NOISE_FACTOR, _NOISE_SHARES = 2, (0.05, 0.5)


class RowStatistics:
    """The Gram matrix of some rows, and their number."""

    def __init__(self) -> None:
        self.gram: Any = 0
        self._count = 0

    def add(self, rows: np.ndarray) -> None:
        self.gram, self._count = _add_rows(self.gram, rows), self._count + len(rows)

    @property
    def power(self) -> float:
        """Returns the sum of the rows' squares, for an average depth."""
        return float(jnp.diagonal(self.gram).mean()) if self._count else 0.0

    def hessian(self) -> jax.Array:
        """Returns a positive definite matrix. The power must be positive and finite."""
        share = float(np.clip(_NOISE_FACTOR * len(self.gram) / self._count, *_NOISE_SHARES))
        gram = self.gram / self.power
        return gram + jnp.diag(share * jnp.diagonal(gram) + _DAMPING)


@jax.jit
def _add_rows(gram: Any, rows: jax.Array) -> jax.Array:
    return gram + jnp.matmul(rows.T, rows, precision="highest")
