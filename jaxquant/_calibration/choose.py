"""Parameters chosen from data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.clipping import clip_values
from jaxquant._calibration.extent import Extent, measure, span
from jaxquant._calibration.groups import as_data, into_groups
from jaxquant._primitives.checks import staged
from jaxquant._runtime.sharding import left_to_xla
from jaxquant._types.arguments import ArrayLike, as_choice, as_real
from jaxquant._types.qparams import QParams, as_granularity
from jaxquant._types.qtype import QASYMM8_SIGNED, QType, QTypeLike, as_qtype

METHODS = ("minmax", "percentile", "mse", "entropy")


def choose_params(
    x: ArrayLike,
    qtype: QTypeLike = QASYMM8_SIGNED,
    *,
    axis: int | None = None,
    block_size: int | None = None,
    method: str = "minmax",
    percentile: float = 99.99,
) -> QParams:
    """Parameters for the finite values of `x`, with real zero exact. They are constant in `grad`.

    Args:
        x: Floats of any shape but an empty one. All zeros give the scale 1.
        qtype: The type of the codes.
        axis: Gives each index along this axis its own parameters.
        block_size: Gives them to each block of this many elements along `axis` instead.
        method: "minmax" clips nothing. "percentile" clips the tails. "mse" and "entropy" search
            for the least squared error and the least Kullback-Leibler divergence.
        percentile: Above 0 and at most 100; for the method of that name.

    Example:
        >>> choose_params([-1.0, 0.5, 126.5], "uint8")
        QParams(scale=0.5, zero_point=2, qtype=QASYMM8)
    """
    axis, block_size = as_granularity(axis, block_size)
    method, percentile = as_method(method, percentile)
    return _choose_params(
        as_data("x", x),
        qtype=as_qtype(qtype),
        axis=axis,
        block_size=block_size,
        method=method,
        percentile=percentile,
    )


def as_method(method: Any, percentile: Any) -> tuple[str, float]:
    method, percentile = as_choice("method", method, METHODS), as_real("percentile", percentile)
    if not 0 < percentile <= 100:
        raise ValueError(f"percentile must be above 0 and at most 100, got {percentile}")
    return "minmax" if method == "percentile" and percentile == 100 else method, percentile


@staged("qtype", "axis", "block_size", "method", "percentile")
def _choose_params(
    x: jax.Array,
    *,
    qtype: QType,
    axis: int | None,
    block_size: int | None,
    method: str,
    percentile: float,
) -> QParams:
    groups = into_groups(jax.lax.stop_gradient(x), axis, block_size)
    if method == "minmax":
        extent = measure(groups.data, groups.axes)
    else:
        clip = jax.vmap(lambda row: clip_values(row, qtype, method, percentile))
        extent = left_to_xla(lambda data: clip(groups._replace(data=data).rows()), groups.data)
    shape = () if axis is None else (-1,) if block_size is None else groups.parameter_shape
    return spanning(
        Extent(*(distance.reshape(shape) for distance in extent)), qtype, axis, block_size
    )


def spanning(
    extent: Extent, qtype: QType, axis: int | None, block_size: int | None = None
) -> QParams:
    """Returns the parameters whose codes cover `extent`."""
    scale, zero_point = span(extent, qtype)
    return QParams._unchecked(
        scale=scale,
        zero_point=jnp.zeros((), np.float32) if qtype.symmetric else zero_point,
        qtype=qtype,
        axis=axis,
        block_size=block_size,
    )
