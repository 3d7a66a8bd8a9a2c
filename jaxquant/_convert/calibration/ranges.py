"""Tracks the range of one tensor during calibration, batch by batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.observers import HistogramObserver, MinMaxObserver
from jaxquant._convert.match.patterns.masks.fill_values import GAP, LEAST_FILL, least_fill
from jaxquant._recipe.recipe import Recipe
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QType

# A layer that gave only zeros gets plus and minus this range. With the usual scale of 1 for zeros,
# the next layer's bias would be rounded coarsely, and training could not make the layer nonzero.
_RANGE_OF_ZEROS = 2.0**-4


@jax.jit
def _extremes(x: jax.Array) -> jax.Array:
    rows = x.reshape(-1, *x.shape[-1:] or [1])
    return jnp.where(jnp.isnan(x).any(), np.nan, jnp.stack([rows.min(0), rows.max(0)]))


def channel_extremes(x: Any) -> np.ndarray:
    """Returns the least and the greatest value of each channel, which are NaN if `x` has a NaN."""
    return np.asarray(_extremes(x))


class _Statistics(NamedTuple):
    low: float
    high: float
    histogram: HistogramObserver | None

    def update(self, x: Any, low: float, high: float) -> "_Statistics":
        histogram = self.histogram and self.histogram.update(x)
        return _Statistics(min(self.low, low), max(self.high, high), histogram)

    def update_below(self, x: np.ndarray, limit: float) -> "_Statistics":
        kept = np.where(abs(x) < limit, x, 0)
        return self.update(kept, float(kept.min()), float(kept.max()))


class Range:
    """A tensor's range. It leaves out masks' fill values that stay far from the other values."""

    def __init__(self, recipe: Recipe, is_constant: bool) -> None:
        histogram = None if recipe.method == "minmax" or is_constant else HistogramObserver()
        # These cover all finite values, and only those that are smaller than any fill value.
        self._finite = self._ordinary = _Statistics(0, 0, histogram)
        self._recipe, self._least_fills = recipe, set[float]()

    def update(self, x: Any, extremes: np.ndarray) -> tuple[float, float]:
        """Observes `x`, given its `channel_extremes`, and returns its least and greatest value."""
        low, high = float(extremes.min()), float(extremes.max())
        if max(-low, high) >= LEAST_FILL and (floor := least_fill(np.asarray(x))):
            self._least_fills |= {floor, np.inf} if np.isinf(high - low) else {floor}
        if self._least_fills:
            self._finite = self._finite.update_below(np.asarray(x), np.inf)
            self._ordinary = self._ordinary.update_below(np.asarray(x), min(self._least_fills))
        else:
            self._finite = self._ordinary = self._finite.update(x, low, high)
        return low, high

    @property
    def least_fill(self) -> float | None:
        """Returns the least magnitude of a mask's fill values, or None if there were none."""
        reach = GAP * max(-self._ordinary.low, self._ordinary.high)
        if self._least_fills and min(self._least_fills) >= reach:
            return min(self._least_fills)
        return np.inf if np.inf in self._least_fills else None

    @property
    def _statistics(self) -> _Statistics:
        return self._finite if self.least_fill in (None, np.inf) else self._ordinary

    @property
    def width(self) -> float:
        return self._statistics.high - self._statistics.low

    @property
    def bounds(self) -> tuple[float, float]:
        return self._statistics.low, self._statistics.high

    def with_bounds(self, low: float, high: float) -> "Range":
        """Returns a range that has seen just these two values."""
        other = Range(self._recipe, is_constant=True)
        other._finite = other._ordinary = _Statistics(min(low, 0), max(high, 0), None)
        return other

    def choose_params(self, qtype: QType, widens_zeros: bool = True) -> QParams:
        recipe, (low, high, histogram) = self._recipe, self._statistics
        if widens_zeros and not self.width:
            low, high = -_RANGE_OF_ZEROS, _RANGE_OF_ZEROS
        elif histogram is not None:
            options: dict[str, Any] = {"method": recipe.method, "percentile": recipe.percentile}
            return histogram.choose_params(qtype, **options)
        return MinMaxObserver().update([float(low), high]).choose_params(qtype)
