"""Finds the weights that are better left in float, because rounding ruins them or gains nothing."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant._convert.match.patterns.masks.fill_values import LEAST_FILL
from jaxquant._types.arguments import is_concrete
from jaxquant.ops.formats.packed import Arrangement, sizes_of

# A matrix is thin if its shorter side is at most this, and at most this share of the usual one.
_THIN_SIDE, _THIN_SHARE = 64, 1 / 8
# Sinusoids in bfloat16 follow their recurrence to within this share, and learned rows not at all.
_RECURRENCE_ERROR = 0.02
_PROBED_ROWS = 64


def thin_matrices(arrangements: Mapping[int, Arrangement]) -> set[int]:
    """Returns the keys of matrices such as routers and adapters, which are thin beside the rest."""
    sizes = {key: sizes_of(arrangement) for key, arrangement in arrangements.items()}
    if not sizes:
        return set()
    sides = {key: min(depth, columns) for key, (_, depth, columns) in sizes.items()}
    # The usual side is the median over all single weights.
    ordered = sorted(sides, key=sides.__getitem__)
    counts = np.cumsum([math.prod(sizes[key]) for key in ordered])
    usual = sides[ordered[np.searchsorted(counts, counts[-1] / 2)]]
    return {key for key, side in sides.items() if side <= min(_THIN_SIDE, _THIN_SHARE * usual)}


def must_stay_exact(table: Any) -> bool:
    """Returns whether a looked-up table holds masks, or sines and cosines of positions."""
    if not is_concrete(table) or not hasattr(table, "min"):
        return False
    return bool(table.min() <= -LEAST_FILL) or _holds_sinusoids(table.squeeze())


def _holds_sinusoids(table: Any) -> bool:
    """Returns whether each column is a sinusoid, in which `w[i-1] + w[i+1] = c * w[i]`."""
    rows = np.asarray(table[:_PROBED_ROWS], np.float64)
    if len(rows) < 8 or not np.isfinite(rows).all() or (rows == rows[0]).all():
        return False
    inner, neighbours = rows[1:-1], rows[:-2] + rows[2:]
    multiples = (inner * neighbours).sum(0) / np.maximum(np.square(inner).sum(0), 1e-300)
    error = np.linalg.norm(neighbours - multiples * inner)
    return bool(error < _RECURRENCE_ERROR * np.linalg.norm(inner) and abs(rows).max() <= 2)
