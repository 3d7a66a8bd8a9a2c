"""Data cut into the groups of elements that share parameters."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._types.arguments import as_axis, as_floats
from jaxquant._types.qparams import Shape, full_parameter_shape


def as_data(name: str, value: Any) -> jax.Array:
    x = as_floats(name, value)
    if x.size == 0:
        raise ValueError(f"{name} must hold at least one value, got shape {x.shape}")
    return x


class Groups(NamedTuple):
    data: jax.Array  # with an axis of its own for the elements of a block
    axes: tuple[int, ...]  # those of `data` that run within a group
    parameter_shape: Shape  # at the rank of the original array

    def rows(self) -> jax.Array:
        """A row per group, in the order of the parameters."""
        last = range(self.data.ndim - len(self.axes), self.data.ndim)
        return jnp.moveaxis(self.data, self.axes, last).reshape(math.prod(self.parameter_shape), -1)


def into_groups(x: jax.Array, axis: int | None, block_size: int | None = None) -> Groups:
    """Cuts `x` into one group, a group for each index along `axis`, or one for each block."""
    shape = full_parameter_shape(x.shape, axis, block_size)
    if axis is not None:
        axis = as_axis("axis", axis, x.ndim)
    if axis is None or block_size is None:
        return Groups(x, tuple(i for i in range(x.ndim) if i != axis), shape)
    return Groups(x.reshape(*shape[: axis + 1], block_size, *shape[axis + 1 :]), (axis + 1,), shape)
