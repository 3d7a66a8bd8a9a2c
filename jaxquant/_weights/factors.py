"""Axes as products of factors, each of which keeps its meaning through reshapes and transposes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxquant._types.qparams import Shape
from jaxquant.ops.formats.packed import ROLES


class Factor(NamedTuple):
    """An index that counts `size` steps of `stride` among the things of its role."""

    role: str
    size: int
    stride: int


Axes = tuple[tuple[Factor, ...], ...]


def row_major(arrangement: Sequence[tuple[str, int]]) -> list[Factor]:
    """Each role's factors get the strides of an array of their own."""
    return [
        Factor(role, size, math.prod(n for other, n in arrangement[i + 1 :] if other == role))
        for i, (role, size) in enumerate(arrangement)
    ]


def joined(axes: Iterable[Sequence[Factor]]) -> list[Factor]:
    return list(itertools.chain.from_iterable(axes))


def sizes(factors: Iterable[Factor]) -> Shape:
    return tuple(factor.size for factor in factors)


def shape_of(axes: Axes) -> Shape:
    return tuple(math.prod(sizes(axis)) for axis in axes)


def as_axes(factors: Iterable[Factor], shape: Shape) -> Axes | None:
    """Deals the factors out to axes of `shape`. None if an axis would end inside a factor."""
    left: list[Factor] = []  # from the last to the first
    for factor in reversed([factor for factor in factors if factor.size > 1]):
        if (
            left
            and factor.role == left[-1].role
            and factor.stride == left[-1].stride * left[-1].size
        ):
            left[-1] = left[-1]._replace(size=left[-1].size * factor.size)
        else:
            left.append(factor)
    axes = []
    for size in shape:
        axis = []
        while size != 1:
            if not isinstance(size, int) or not left:
                return None
            role, whole, stride = left.pop()
            part = min(size, whole)
            if max(size, whole) % part:
                return None
            if part < whole:
                left.append(Factor(role, whole // part, stride))
            axis.append(Factor(role, part, stride * whole // part))
            size //= part
        axes.append(tuple(axis))
    return None if left else tuple(axes)


def stored_order(factors: Sequence[Factor]) -> list[int]:
    """Their indices, in the order in which their things lie in memory."""
    return sorted(
        range(len(factors)), key=lambda i: (ROLES.index(factors[i].role), -factors[i].stride)
    )


def arranged(array: Any, factors: Sequence[Factor], lead: Shape = ()) -> Any:
    """Takes an array that is in the stored order to one with an axis for each factor."""
    order = stored_order(factors)
    stored = array.reshape((*lead, *(factors[i].size for i in order)))
    places = (len(lead) + order.index(i) for i in range(len(order)))
    return stored.transpose((*range(len(lead)), *places))
