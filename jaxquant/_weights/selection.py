"""Finds the weights that need more bits than the rest, and those that gain nothing from fewer."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.match.patterns.masks.fill_values import LEAST_FILL
from jaxquant._runtime.sharding import left_to_xla
from jaxquant._weights.layout import Layout
from jaxquant._weights.views.survey import Uses
from jaxquant.ops.formats.packed import Arrangement, sizes_of

# A matrix is thin if its smaller dimension is at most one of these sizes, and also at most the
# share next to it of the model's usual dimension.
_THIN_LIMITS = {64: 1 / 8, 256: 1 / 16}
# Sinusoids in bfloat16 follow their recurrence to within this share, and learned rows not at all.
_RECURRENCE_ERROR = 0.02
_PROBED_ROWS = 64
# Without a table to compare it with, a head is known by having at least so many columns.
_LEAST_VOCABULARY = 8192


def thin_matrices(arrangements: Mapping[int, Arrangement]) -> set[int]:
    """Returns the keys of matrices such as routers and adapters, which are thin beside the rest."""
    sizes = {key: sizes_of(arrangement) for key, arrangement in arrangements.items()}
    if not sizes:
        return set()
    smaller = {key: min(depth, columns) for key, (_, depth, columns) in sizes.items()}
    # The usual dimension is the median, in which each matrix counts by its number of elements.
    ordered = sorted(smaller, key=smaller.__getitem__)
    counts = np.cumsum([math.prod(sizes[key]) for key in ordered])
    usual = smaller[ordered[np.searchsorted(counts, counts[-1] / 2)]]
    most = max(min(size, share * usual) for size, share in _THIN_LIMITS.items())
    return {key for key, size in smaller.items() if size <= most}


def vocabularies(layouts: Mapping[int, Layout], uses: Mapping[int, Uses]) -> set[int]:
    """Returns the keys of the tables that are looked up, and of the heads that score their rows."""
    sizes = {key: sizes_of(layout.factors) for key, layout in layouts.items()}
    found = {key for key in layouts if uses[key].look_ups}
    lengths = {sizes[key][2] for key in found}
    multiplied = [key for key in layouts if uses[key].products]
    last = max(multiplied, key=lambda key: uses[key].multiplied_by[-1].index, default=None)
    depths = {sizes[key][1] for key in multiplied}
    for key in multiplied:
        matrices, _, columns = sizes[key]
        is_last_and_wide = key == last and len(multiplied) > 1 and columns >= _LEAST_VOCABULARY
        # A hidden layer of the same width would be followed by a matrix of that depth.
        if matrices == 1 and (
            is_last_and_wide or (columns in lengths and (key == last or columns not in depths))
        ):
            found.add(key)
    return found


def must_stay_exact(table: Any) -> Any:
    """Returns whether a looked-up table holds masks, or sines and cosines of positions."""
    return not isinstance(table, jax.ShapeDtypeStruct) and left_to_xla(_is_exact_table, table)


@jax.jit
def _is_exact_table(table: jax.Array) -> jax.Array:
    table = jax.lax.stop_gradient(table).squeeze()
    return (table.min() <= -LEAST_FILL) | _holds_sinusoids(table[:_PROBED_ROWS].astype(np.float32))


def _holds_sinusoids(rows: jax.Array) -> Any:
    """Returns whether each column is a sinusoid, in which `w[i-1] + w[i+1] = c * w[i]`."""
    if len(rows) < 8:
        return False
    inner, neighbours = rows[1:-1], rows[:-2] + rows[2:]
    power = jnp.maximum(jnp.square(inner).sum(0, keepdims=True), np.finfo(np.float32).tiny)
    multiples = (inner * neighbours).sum(0, keepdims=True) / power
    error = jnp.linalg.norm((neighbours - multiples * inner).ravel())
    is_near = error < _RECURRENCE_ERROR * jnp.linalg.norm(inner.ravel())
    return is_near & (abs(rows).max() <= 2) & (rows != rows[:1]).any()
