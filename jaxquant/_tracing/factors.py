"""Axes as products of factors, each of which keeps its meaning through reshapes and transposes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxquant._types.qparams import Shape


class Factor(NamedTuple):
    """One factor of an axis: an index that takes `size` values, which lie `stride` apart."""

    role: str  # what it counts, such as matrices, depths or columns
    size: int
    stride: int  # in units of what it counts


Axes = tuple[tuple[Factor, ...], ...]


def row_major(arrangement: Sequence[tuple[str, int]]) -> list[Factor]:
    """Returns the factors, with row-major strides that are counted for each role separately."""
    return [
        Factor(role, size, math.prod(n for other, n in arrangement[i + 1 :] if other == role))
        for i, (role, size) in enumerate(arrangement)
    ]


def joined(axes: Iterable[Sequence[Factor]]) -> list[Factor]:
    return list(itertools.chain.from_iterable(axes))


def with_role(role: str, factors: Iterable[Factor]) -> list[Factor]:
    return [factor for factor in factors if factor.role == role]


def sizes(factors: Iterable[Factor]) -> Shape:
    return tuple(factor.size for factor in factors)


def shape_of(axes: Axes) -> Shape:
    return tuple(math.prod(sizes(axis)) for axis in axes)


def as_axes(factors: Iterable[Factor], shape: Shape) -> Axes | None:
    """Regroups factors into axes of `shape`, or returns None if they do not divide that way."""
    remaining: list[Factor] = []  # from the last to the first, with contiguous factors merged
    for factor in reversed([factor for factor in factors if factor.size > 1]):
        inner = remaining[-1] if remaining else None
        if inner and factor.role == inner.role and factor.stride == inner.stride * inner.size:
            remaining[-1] = inner._replace(size=inner.size * factor.size)
        else:
            remaining.append(factor)
    axes = []
    for size in shape:
        axis = []
        while size != 1:
            if not isinstance(size, int) or not remaining:
                return None
            role, whole, stride = remaining.pop()
            part = min(size, whole)
            if max(size, whole) % part:
                return None
            if part < whole:
                remaining.append(Factor(role, whole // part, stride))
            axis.append(Factor(role, part, stride * whole // part))
            size //= part
        axes.append(tuple(axis))
    return None if remaining else tuple(axes)


def aligned(array: Any, labels: Sequence[Any], wanted: Sequence[Any]) -> Any:
    """Transposes an array with labelled axes to `wanted`. A label that it lacks gets size 1."""
    order = [labels.index(label) for label in wanted if label in labels]
    shape = [array.shape[labels.index(label)] if label in labels else 1 for label in wanted]
    return array.transpose(order).reshape(shape)
