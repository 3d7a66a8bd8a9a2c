"""What calibration learns of one tensor, batch by batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.observers import HistogramObserver, MinMaxObserver
from jaxquant._convert.match.patterns.masks.fill_values import GAP, LEAST_FILL, least_fill
from jaxquant._recipe.recipe import Recipe
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QType

# A layer that gave only zeros gets this range on both sides. With the scale 1 that zeros have, the
# next layer's bias would be rounded coarsely, and training could not bring the layer to life.
_RANGE_OF_ZEROS = 2.0**-4


@jax.jit
def _extremes(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(), np.nan, jnp.stack([x.min(), x.max()]))


class _Seen(NamedTuple):
    low: float
    high: float
    histogram: HistogramObserver | None

    def update(self, x: Any, low: float, high: float) -> "_Seen":
        histogram = self.histogram and self.histogram.update(x)
        return _Seen(min(self.low, low), max(self.high, high), histogram)

    def update_below(self, x: np.ndarray, limit: float) -> "_Seen":
        kept = np.where(abs(x) < limit, x, 0)
        return self.update(kept, float(kept.min()), float(kept.max()))


class Range:
    """It leaves out the fill values of masks, if they stay apart in all batches."""

    def __init__(self, recipe: Recipe, is_constant: bool) -> None:
        histogram = None if recipe.method == "minmax" or is_constant else HistogramObserver()
        self._finite = self._ordinary = _Seen(0, 0, histogram)
        self._recipe, self._floors = recipe, set[float]()

    def update(self, x: Any) -> tuple[float, float]:
        """Gives the least and the greatest of all values of `x`, which are NaN if one is."""
        low, high = np.asarray(_extremes(x)).tolist()
        if max(-low, high) >= LEAST_FILL and (floor := least_fill(np.asarray(x))):
            self._floors |= {floor, np.inf} if np.isinf(high - low) else {floor}
        if self._floors:
            self._finite = self._finite.update_below(np.asarray(x), np.inf)
            self._ordinary = self._ordinary.update_below(np.asarray(x), min(self._floors))
        else:
            self._finite = self._ordinary = self._finite.update(x, low, high)
        return low, high

    @property
    def least_fill(self) -> float | None:
        reach = GAP * max(-self._ordinary.low, self._ordinary.high)
        if self._floors and min(self._floors) >= reach:
            return min(self._floors)
        return np.inf if np.inf in self._floors else None

    @property
    def _seen(self) -> _Seen:
        return self._finite if self.least_fill in (None, np.inf) else self._ordinary

    @property
    def width(self) -> float:
        return self._seen.high - self._seen.low

    @property
    def bounds(self) -> tuple[float, float]:
        return self._seen.low, self._seen.high

    def choose_params(self, qtype: QType, widens_zeros: bool = True) -> QParams:
        recipe, (low, high, histogram) = self._recipe, self._seen
        if widens_zeros and not self.width:
            low, high = -_RANGE_OF_ZEROS, _RANGE_OF_ZEROS
        elif histogram is not None:
            options: dict[str, Any] = {"method": recipe.method, "percentile": recipe.percentile}
            return histogram.choose_params(qtype, **options)
        return MinMaxObserver().update([float(low), high]).choose_params(qtype)
