"""Chooses codes on GGUF's grids, whose blocks have a float16 scale and perhaps an offset."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import narrow, widen
from jaxquant._types.qtype import QType
from jaxquant._weights.quantizers.scale_search import error_costs, trial_factors
from jaxquant.ops.formats.coded_panels import Grid

_LEAST_SCALE = float(np.finfo(np.float16).smallest_subnormal)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GridCodes:
    """A matrix of codes. A weight is its code times its block's scale, plus the offset."""

    values: jax.Array
    scale: jax.Array  # These two are (blocks, columns), in float32. The scale may be negative.
    offset: jax.Array
    qtype: QType = dataclasses.field(metadata={"static": True})

    def _replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def dequantize(self) -> jax.Array:
        blocks = self.values.reshape(len(self.scale), -1, self.values.shape[1]).astype(np.float32)
        return (blocks * self.scale[:, None] + self.offset[:, None]).reshape(self.values.shape)


def quantize_to_grid(
    w: jax.Array, start: tuple[jax.Array, jax.Array], grid: Grid, importance: jax.Array | None
) -> GridCodes:
    """Quantizes a matrix of whole blocks. `start` has the low and high end of each one's range."""
    # As in llama.cpp's own files, no byte is -128.
    qtype = dataclasses.replace(grid.qtype, narrow=grid.qtype.bits == 8)
    count = len(start[0])
    by_block = None if importance is None else importance.reshape(count, -1, 1)
    codes, scale, offset = jax.lax.map(
        lambda block: _quantize_block(qtype, grid.coding.has_offsets, *block),
        (w.reshape(count, -1, w.shape[1]), *start, by_block),
    )
    return GridCodes(codes.reshape(w.shape).astype(qtype.dtype), scale, offset, qtype)


def _in_float16(x: jax.Array) -> jax.Array:
    return widen(narrow(x, np.float16))


def _as_scale(x: jax.Array) -> jax.Array:
    return _in_float16(jnp.copysign(jnp.maximum(jnp.abs(x), _LEAST_SCALE), x))


def _quantize_block(
    qtype: QType,
    has_offsets: bool,
    w: jax.Array,
    low: jax.Array,
    high: jax.Array,
    importance: jax.Array | None,
) -> tuple[jax.Array, ...]:
    """Returns the codes of one block of every column, and the best scale and offset for each."""
    if has_offsets:
        start, centre, middle = (high - low) / qtype.qmax, (high + low) / 2, qtype.qmax / 2
    else:  # The number of the greatest magnitude gets the lowest code, whatever its sign.
        start, centre, middle = jnp.where(high > -low, high, low) / qtype.qmin, 0 * low, 0
    start = _as_scale(start)
    cost = error_costs(w, w / start[None], importance)

    def nearest(scale: jax.Array, offset: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round((w - offset[None]) / scale[None]), qtype.qmin, qtype.qmax)

    def mean(x: jax.Array) -> jax.Array:
        return (cost * x).sum(0) / cost.sum(0)

    def try_factor(best: tuple[jax.Array, ...], factor: jax.Array) -> Any:
        codes = nearest(start / factor, centre - middle * start / factor)
        centred = codes - mean(codes)[None] if has_offsets else codes
        scale = _as_scale(mean(centred * w) / mean(centred * centred))  # by least squares
        offset = _in_float16(mean(w - scale[None] * codes)) if has_offsets else centre
        error = mean(((scale[None] * codes + offset[None] - w) / start[None]) ** 2)
        is_better = error < best[0]
        return jax.tree.map(
            lambda *pair: jnp.where(is_better, *pair), (error, scale, offset), best
        ), None

    first = jnp.full_like(start, np.inf), start, _in_float16(centre - middle * start)
    (_, scale, offset), _ = jax.lax.scan(try_factor, first, trial_factors(qtype))
    return nearest(scale, offset), scale, offset
