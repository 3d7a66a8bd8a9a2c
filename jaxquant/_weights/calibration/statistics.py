"""Estimates the Hessian of a matrix's error from the rows that multiply it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._weights.quantizers.gptq import error_shares

# This share of the rows' mean power is added to each depth, as in the paper.
_DAMPING = 0.01
# Correlations in a small sample are partly chance, and codes that rely on them do worse on other
# data. So each depth also gets noise of a share of its own power, which the last rows choose.
_NOISE_SHARES, _HELD_OUT_ROWS = (0.0, 0.02, 0.08, 0.3), 1024
# Users' later data differs from the batches more than those last rows do.
_MARGIN = 2.5


class RowStatistics:
    """The Gram matrix of all rows, and the last of them."""

    def __init__(self) -> None:
        self.gram: Any = 0
        self._count, self._last = 0, list[np.ndarray]()

    def add(self, rows: np.ndarray) -> None:
        self.gram, self._count = _add_rows(self.gram, rows), self._count + len(rows)
        self._last = [np.concatenate([*self._last, rows])[-_HELD_OUT_ROWS:].copy()]

    @property
    def power(self) -> float:
        """Returns the sum of the rows' squares, for an average depth."""
        return float(jnp.diagonal(self.gram).mean()) if self._count else 0.0

    def hessian(self) -> jax.Array:
        """Returns a positive definite matrix. The power must be positive and finite."""
        held_out = self._last[0][-max(self._count // 4, 1) :]
        # A fixed shape spares a compilation for each number of rows.
        padded = np.pad(held_out, [(0, -len(held_out) % (_HELD_OUT_ROWS // 4)), (0, 0)])
        return _hessian(self.gram / self.power, padded / np.float32(np.sqrt(self.power)))


@jax.jit
def _add_rows(gram: Any, rows: jax.Array) -> jax.Array:
    return gram + jnp.matmul(rows.T, rows, precision="highest")


def _damped(gram: jax.Array, share: Any) -> jax.Array:
    return gram + jnp.diag(share * jnp.diagonal(gram) + _DAMPING)


@jax.jit
def _hessian(gram: jax.Array, held_out: jax.Array) -> jax.Array:
    order = jnp.argsort(-jnp.diagonal(gram))
    others = (gram - _add_rows(0, held_out))[order][:, order]

    def loss(share: jax.Array) -> jax.Array:
        """Returns the error on the held-out rows, if each rounding adds noise of equal power."""
        shares, _ = error_shares(_damped(others, share))
        errors = jax.scipy.linalg.solve_triangular(shares.T, held_out.T[order], unit_diagonal=True)
        return jnp.square(errors).sum()

    shares = jnp.array(_NOISE_SHARES, np.float32)
    losses = jnp.nan_to_num(jax.lax.map(loss, shares), nan=np.inf)
    return _damped(gram, _MARGIN * shares[losses.argmin()])
