"""Histograms that grow and merge exactly.

Equal bins cover -2**e to 2**e, for the least `e` that holds the data. When the data outgrows that,
neighbouring bins join, so the counts never depend on the order in which the data came.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.extent import Extent, measure

BINS = 4096


class Histogram(NamedTuple):
    """The distribution of one group's finite values."""

    extent: Extent
    counts: jax.Array  # float32, of the values that are not zero
    zeros: jax.Array  # kept apart, since zero is exact under any parameters

    @property
    def exponent(self) -> jax.Array:
        return exponent_of(self.extent)

    @property
    def edges(self) -> jax.Array:
        """The edges of the bins, in units of 2**exponent."""
        return jnp.linspace(-1, 1, self.counts.size + 1, dtype=np.float32)

    def widened(self, extent: Extent) -> "Histogram":
        """The same values in the bins of an extent that encloses this one."""
        bins = self.counts.size
        growth = jnp.minimum(exponent_of(extent) - self.exponent, 30)
        place = ((jnp.arange(bins, dtype=np.int32) - bins // 2) >> growth) + bins // 2
        return Histogram(extent, jnp.zeros_like(self.counts).at[place].add(self.counts), self.zeros)


def exponent_of(extent: Extent) -> jax.Array:
    """The least `e`, but at least -126, with all values inside (-2**e, 2**e)."""
    largest = jnp.maximum(abs(extent.above), abs(extent.below))
    return (jax.lax.bitcast_convert_type(largest, np.int32) >> 23) - 126


def times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """Returns `x * 2**exponent` exactly, in two steps since that power may not be normal."""
    first, second = (
        jax.lax.bitcast_convert_type((part + 127) << 23, np.float32)
        for part in (exponent // 2, exponent - exponent // 2)
    )
    return jax.lax.optimization_barrier(x * first) * second


def count(values: jax.Array, bins: int = BINS) -> Histogram:
    """The histogram of all the values. `bins` is a power of two."""
    values = values.astype(np.float32)
    extent = Extent(
        *(distance.reshape(()) for distance in measure(values, tuple(range(values.ndim))))
    )
    units = times_power_of_two(values, -exponent_of(extent))
    place = jnp.floor(units * (bins // 2)).astype(np.int32)
    place = jnp.where(values < 0, jnp.minimum(place, -1), place) + bins // 2  # if it underflowed
    place = jnp.where(jnp.isfinite(values), jnp.where(values == 0, bins, place), bins + 1)
    counts = jnp.zeros(bins + 2, np.uint32).at[place].add(1).astype(np.float32)
    return Histogram(extent, counts[:bins], counts[bins])
