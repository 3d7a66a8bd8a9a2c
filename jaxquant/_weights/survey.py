"""Finds out along which axes a function multiplies each weight, or looks rows up in it."""

import dataclasses
import itertools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxquant._types.qparams import Shape
from jaxquant._weights.factors import Factor, as_axes, joined, row_major, with_role
from jaxquant._weights.views import STATIC, Product, WeightView
from jaxquant.ops.formats.packed import COLUMN, DEPTH, STACK, Arrangement

# In a survey, a factor belongs either to the weight itself or to indices that selected from it.
_WEIGHT, _INDEX = "weight", "index"
# A shorter table stays in float: it is more likely the biases of a stack of layers. A scalar index
# may well be a layer's number, so a table that it reads must be longer still.
_MIN_ROWS, _MIN_ROWS_FOR_ONE_INDEX = 16, 256


class Use(NamedTuple):
    depth: list[Factor]
    columns: list[Factor]


@dataclasses.dataclass(eq=False)
class Uses:
    """The products and look-ups in which a function uses one weight."""

    shape: Shape
    dtype: Any
    products: list[Use] = dataclasses.field(default_factory=list)
    look_ups: list[Use] = dataclasses.field(default_factory=list)

    def view(self) -> "SurveyView":
        axes = as_axes(row_major([(_WEIGHT, math.prod(self.shape))]), self.shape)
        assert axes is not None
        return SurveyView(axes, (), self)

    def arrangement(self) -> Arrangement | None:
        """Returns the arrangement for the first product that has one, or else the first look-up."""
        found = (_arrangement(self.shape, use) for use in self.products + self.look_ups)
        return next(filter(None, found), None)


def _arrangement(shape: Shape, use: Use) -> Arrangement | None:
    """Returns the weight's factors with their roles, or None if no matrix fits within its axes."""
    spans = [
        (f.stride, f.stride * f.size, role)
        for role, factors in zip((DEPTH, COLUMN), use, strict=True)
        for f in factors
    ]
    edges = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}
    cuts = sorted(edges.union(*(span[:2] for span in spans)), reverse=True)
    if not all(use) or any(outer % inner for outer, inner in itertools.pairwise(cuts)):
        return None
    return tuple(
        (next((role for low, high, role in spans if low <= inner < high), STACK), outer // inner)
        for outer, inner in itertools.pairwise(cuts)
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SurveyView(WeightView):
    """A view that only records how its weight is used, in a trace that is thrown away."""

    uses: Uses = dataclasses.field(metadata=STATIC)

    def decode(self) -> jax.Array:
        return self.cast(jnp.zeros(self.shape, self.uses.dtype))

    def is_stacked(self, axis: int) -> bool:
        return sum(bool(with_role(_WEIGHT, xs)) for i, xs in enumerate(self.axes) if i != axis) >= 2

    def take(self, axis: int, indices: Any) -> Self:
        chosen = row_major([(_INDEX, size) for size in indices.shape])
        axes = tuple(() if factor.size == 1 else (factor,) for factor in chosen)
        return dataclasses.replace(self, axes=self.axes[:axis] + axes + self.axes[axis + 1 :])

    def look_up(self, axis: int, indices: jax.Array) -> None:
        depth = with_role(_WEIGHT, joined(self.axes[:axis] + self.axes[axis + 1 :]))
        if self.shape[axis] >= (_MIN_ROWS if indices.ndim else _MIN_ROWS_FOR_ONE_INDEX):
            self.uses.look_ups.append(Use(depth, with_role(_WEIGHT, self.axes[axis])))

    def kernel_form(self, product: Product) -> Hashable | None:
        _, free, contracted = product.factors
        self.uses.products.append(Use(with_role(_WEIGHT, contracted), with_role(_WEIGHT, free)))
        return None
