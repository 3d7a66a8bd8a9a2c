"""QParams: how real numbers map to codes."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.arguments import ArrayLike, Rule, as_axis, as_int, as_numbers, cast
from jaxquant._types.pytree import Pytree, summarize
from jaxquant._types.qtype import (
    QASYMM8_SIGNED,
    WEIGHT_TYPE,
    QType,
    QTypeLike,
    as_qtype,
    name_of,
    zero_point_range,
    zero_point_rule,
)

Shape = tuple[Any, ...]  # sizes may be symbolic

# XLA flushes denormals. In this range that changes no quantized value.
MIN_SCALE, MAX_SCALE = np.float32(2.0**-125), np.float32(2.0**126)
SCALE_RULE = Rule(
    "scale", "positive, from 2**-125 to 2**126", lambda s: (s >= MIN_SCALE) & (s <= MAX_SCALE)
)


class QParams(Pytree):
    """The map `real = scale * (code - zero_point)`, as a pytree with two float32 leaves.

    Args:
        scale: A scalar; with `axis`, a vector along it; with `block_size`, an array of the data's
            shape with that axis divided by `block_size`. Without `axis`, an array of the data's
            rank that broadcasts to it serves too.
        zero_point: The code of real zero: a scalar, or shaped like `scale`. It is held as a float,
            so that it can be learned, and is rounded to the nearest code where it is used.
        qtype: A QType, or an integer dtype.
        axis: The axis along which the parameters vary.
        block_size: How many neighbours along `axis` share parameters. It must divide that axis.

    Example:
        >>> QParams([0.5, 0.25], qtype="QSYMM8", axis=-1)
        QParams(scale=[0.5, 0.25], zero_point=0, qtype=QSYMM8, axis=-1)
    """

    _leaves = ("scale", "zero_point")
    _static: ClassVar[tuple[str, ...]] = ("qtype", "axis", "block_size")
    _typed_leaf = 1

    scale: jax.Array
    zero_point: jax.Array
    qtype: QType
    axis: int | None
    block_size: int | None

    def __init__(
        self,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        qtype: QTypeLike = QASYMM8_SIGNED,
        *,
        axis: int | None = None,
        block_size: int | None = None,
    ) -> None:
        qtype = as_qtype(qtype)
        axis, block_size = as_granularity(axis, block_size)
        scales, zero_points = as_numbers("scale", scale), as_numbers("zero_point", zero_point)
        SCALE_RULE.enforce(scales)
        zero_point_rule(qtype).enforce(zero_points)
        if 1 not in (scales.size, zero_points.size) and not _are_broadcastable(scales, zero_points):
            raise ValueError(
                f"zero_point must be a scalar or have the shape of scale, {scales.shape}, "
                f"got shape {zero_points.shape}"
            )
        vars(self).update(
            scale=cast(scales, np.float32),
            zero_point=cast(zero_points, np.float32),
            qtype=qtype,
            axis=axis,
            block_size=block_size,
        )

    def _type_name(self) -> str | None:
        granularity = self.axis, self.block_size
        if (self.qtype, *granularity) in ((QASYMM8_SIGNED, None, None), (WEIGHT_TYPE, -1, None)):
            return None
        stated = zip(("axis", "block"), granularity, strict=True)
        return "_".join([name_of(self.qtype), *(f"{k}{n}" for k, n in stated if n is not None)])

    def __repr__(self) -> str:
        granularity = "".join(
            f", {name}={value}"
            for name, value in (("axis", self.axis), ("block_size", self.block_size))
            if value is not None
        )
        return (
            f"QParams(scale={summarize(self.scale)}, zero_point={summarize(self.zero_point)}, "
            f"qtype={self.qtype}{granularity})"
        )


def _are_broadcastable(a: Any, b: Any) -> bool:
    return a.ndim == b.ndim and all(
        m == n or 1 in (m, n) for m, n in zip(a.shape, b.shape, strict=True)
    )


def as_granularity(axis: Any, block_size: Any) -> tuple[int | None, int | None]:
    if block_size is not None:
        if (block_size := as_int("block_size", block_size)) < 1:
            raise ValueError(f"block_size must be at least 1, got {block_size}")
        if axis is None:
            raise ValueError(f"block_size={block_size} needs the axis that the blocks lie along")
    return None if axis is None else as_int("axis", axis), block_size


def full_parameter_shape(shape: Shape, axis: int | None, block_size: int | None) -> Shape:
    """The shape, at the data's rank, of one parameter per tensor, per index or per block."""
    if axis is None:
        return (1,) * len(shape)
    axis = as_axis("axis", axis, len(shape))
    if block_size is None:
        return tuple(size if i == axis else 1 for i, size in enumerate(shape))
    if shape[axis] % block_size != 0:
        raise ValueError(
            f"block_size must divide the size {shape[axis]} of axis {axis}, got {block_size}; "
            "pad the data to a whole number of blocks"
        )
    return (*shape[:axis], shape[axis] // block_size, *shape[axis + 1 :])


def at_rank(
    name: str, parameter: jax.Array, shape: Shape, axis: int | None, block_size: int | None = None
) -> jax.Array:
    """Checks `parameter`, and reshapes it to the rank of `shape`, with sizes that divide it."""
    full = full_parameter_shape(shape, axis, block_size)
    given = parameter.shape
    if given in ((), (1,)) or (axis is None and all(size == 1 for size in given)):
        return parameter.reshape((1,) * len(shape))
    if axis is not None and block_size is None:
        if given in ((shape[axis],), full):
            return parameter.reshape(full)
        fits = f"shape {(shape[axis],)}, to match axis {axis} of"
    elif axis is not None:
        if _broadcasts_to(given, full) and given[axis] == full[axis]:
            return parameter
        fits = f"shape {full}, for blocks of {block_size} along axis {axis} of"
    else:
        if _broadcasts_to(given, shape):
            return parameter
        fits = "an axis to lie along, or have the rank of and broadcast to"
    raise ValueError(f"{name} must be a scalar or have {fits} shape {shape}; got shape {given}")


def _broadcasts_to(given: Shape, full: Shape) -> bool:
    return len(given) == len(full) and all(m in (1, n) for m, n in zip(given, full, strict=True))


def lay_out(params: QParams, shape: Shape, xp: Any = jnp) -> tuple[jax.Array, jax.Array]:
    """The float32 scale and zero point at the rank of data of `shape`."""
    scale, zero_point = (
        at_rank(name, xp.asarray(leaf, np.float32), shape, params.axis, params.block_size)
        for name, leaf in (("scale", params.scale), ("zero_point", params.zero_point))
    )
    if params.qtype.symmetric:
        zero_point = xp.zeros((1,) * len(shape), np.float32)
    return scale, zero_point


def without_blocks(parameter: jax.Array, shape: Shape) -> jax.Array:
    """`parameter` repeated along each axis on which it does not broadcast to `shape`."""
    for axis, (count, size) in enumerate(zip(parameter.shape, shape, strict=True)):
        if count not in (1, size):
            parameter = jnp.repeat(parameter, size // count, axis)
    return parameter


def nearest_zero_point(zero_point: jax.Array, qtype: QType, xp: Any = jnp) -> jax.Array:
    """The int32 code that a float zero point stands for."""
    rounded = xp.where(xp.isnan(zero_point), 0, xp.round(zero_point))
    return xp.clip(rounded, *zero_point_range(qtype)).astype(np.int32)
