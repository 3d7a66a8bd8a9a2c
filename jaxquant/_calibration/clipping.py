"""The methods that trade clipping for finer steps. Each finds one group's extent."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.extent import Extent, measure, span
from jaxquant._calibration.histogram import (
    BINS,
    Histogram,
    count,
    exponent_of,
    times_power_of_two,
)
from jaxquant._types.qtype import QType

# Each pass of the search tries these factors on (above, below): first on both together, then on
# each alone, and last on both in fine steps.
_COARSE, _FINE = 2 ** (-np.arange(48) / 6), 2 ** (np.array([0, *range(-7, 8)]) / 48)
_EITHER_WAY = 2 ** (np.array([0, *range(-19, 12)]) / 6)
_KEPT = np.ones_like(_EITHER_WAY)
_PASSES = [
    np.stack(pair, 1, dtype=np.float32)
    for pair in [(_COARSE, _COARSE), (_EITHER_WAY, _KEPT), (_KEPT, _EITHER_WAY), (_FINE, _FINE)]
]

Loss = Callable[[jax.Array, jax.Array], jax.Array]  # of a scale and a zero point


def clip_values(values: jax.Array, qtype: QType, method: str, percentile: float) -> Extent:
    """Returns the extent that `method` keeps of one group's values."""
    values = values.astype(np.float32)
    if method == "entropy":
        # Few values cannot fill many bins, and the work should follow the size of the data.
        bins = min(BINS, 2 << values.size.bit_length()) if isinstance(values.size, int) else BINS
        return clip_histogram(count(values, bins), qtype, method, percentile)
    whole = Extent(*(distance[0] for distance in measure(values, (0,))))
    units = times_power_of_two(values, -exponent_of(whole))
    if method == "mse":
        finite = jnp.where(jnp.isfinite(units), units, 0)
        return _search(whole, qtype, functools.partial(_squared_error, finite, 1, qtype))
    numbers = jnp.where(jnp.isfinite(units), units, jnp.nan)
    if _is_signed_symmetric(qtype):
        above = below = jnp.nanpercentile(abs(numbers), percentile)
    else:
        above, low = jnp.nanpercentile(
            numbers, np.array([percentile, 100 - percentile], np.float32)
        )
        below = -low
    return _from_units(whole, above, below, qtype)


def clip_histogram(histogram: Histogram, qtype: QType, method: str, percentile: float) -> Extent:
    """Returns the extent that `method` keeps of the values in a histogram."""
    counts, edges = histogram.counts, histogram.edges
    if method == "percentile":
        return _histogram_percentile(histogram, qtype, percentile)
    whole = _in_units(histogram.extent)
    centres = jnp.clip((edges[:-1] + edges[1:]) / 2, -whole.below, whole.above)
    shares = counts / jnp.maximum(counts.sum(), 1)
    loss = _squared_error if method == "mse" else _divergence
    return _search(histogram.extent, qtype, functools.partial(loss, centres, shares, qtype))


def _is_signed_symmetric(qtype: QType) -> bool:
    return qtype.symmetric and qtype.signed


def _in_units(whole: Extent) -> Extent:
    """Scales an extent by a power of two to about 1, where no square overflows or underflows."""
    return Extent(*(times_power_of_two(distance, -exponent_of(whole)) for distance in whole))


def _from_units(whole: Extent, above: jax.Array, below: jax.Array, qtype: QType) -> Extent:
    """Undoes `_in_units` for a clipped extent, and keeps it within `whole`.

    Where clipping would leave nothing but zero, as in sparse data, it returns `whole`.
    """
    above, below = (
        jnp.clip(times_power_of_two(distance, exponent_of(whole)), 0, limit)
        for distance, limit in zip((above, below), whole, strict=True)
    )
    width = above if qtype.symmetric and not qtype.signed else above + below
    return Extent(
        jnp.where(width > 0, above, whole.above), jnp.where(width > 0, below, whole.below)
    )


def _histogram_percentile(histogram: Histogram, qtype: QType, percentile: float) -> Extent:
    half = histogram.counts.size // 2
    positive, negative = histogram.counts[half:], histogram.counts[:half][::-1]
    if _is_signed_symmetric(qtype):
        positive = negative = positive + negative
    dropped = (1 - percentile / 100) * (histogram.counts.sum() + histogram.zeros)

    def reach(counts: jax.Array) -> jax.Array:
        """Returns how far the kept values reach, if those in a bin are spread evenly."""
        from_here_on = jnp.cumsum(counts[::-1])[::-1]
        kept = jnp.clip((from_here_on - dropped) / jnp.maximum(counts, 1), 0, 1)
        return jnp.where(counts > 0, kept, (from_here_on > dropped).astype(np.float32)).sum() / half

    return _from_units(histogram.extent, reach(positive), reach(negative), qtype)


def _search(whole: Extent, qtype: QType, loss: Loss) -> Extent:
    """Returns the extent within `whole` that has the least loss among those tried.

    Each pass starts with the best extent so far, so the result is never worse than `whole`.
    """
    best = limit = jnp.stack(_in_units(whole))
    for factors in _PASSES:
        candidates = jnp.minimum(best[None] * factors, limit[None])
        losses = jax.lax.map(lambda params: loss(*params), span(Extent(*candidates.T), qtype))
        best = candidates[losses.argmin()]
    return _from_units(whole, best[0], best[1], qtype)


def _squared_error(
    values: jax.Array,
    weights: jax.Array | int,
    qtype: QType,
    scale: jax.Array,
    zero_point: jax.Array,
) -> jax.Array:
    steps = jnp.clip(jnp.round(values / scale), qtype.qmin - zero_point, qtype.qmax - zero_point)
    return (weights * (steps * scale - values) ** 2).sum()


def _divergence(
    centres: jax.Array, shares: jax.Array, qtype: QType, scale: jax.Array, zero_point: jax.Array
) -> jax.Array:
    """Returns the Kullback-Leibler divergence between a clipped histogram and its quantization."""
    bins = shares.size
    codes = jnp.round(centres / scale) + zero_point
    too_low, too_high = codes < qtype.qmin, codes > qtype.qmax
    inside = jnp.where(too_low | too_high, 0, shares)
    clipped = inside.at[too_low.sum()].add(jnp.where(too_low, shares, 0).sum())
    clipped = clipped.at[bins - 1 - too_high.sum()].add(jnp.where(too_high, shares, 0).sum())

    # A code's share is spread evenly over those of its bins that hold anything.
    level = jnp.cumsum(jnp.diff(codes, prepend=codes[:1]) != 0)
    total, occupied = (
        jax.ops.segment_sum(per_bin, level, bins, indices_are_sorted=True)[level]
        for per_bin in (inside, (clipped > 0).astype(np.float32))
    )
    kept = jnp.maximum(total / jnp.maximum(occupied, 1), 1e-12)
    divergence = jnp.where(clipped > 0, clipped * jnp.log(clipped / kept), 0).sum()
    # The histogram cannot judge steps that are finer than its bins.
    return jnp.where(scale * bins >= 2, divergence, jnp.inf)
