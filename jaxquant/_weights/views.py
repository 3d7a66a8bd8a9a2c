"""What stands for a weight while a function runs, for as long as steps only move it about."""

import abc
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax

from jaxquant._tracing.program import Equation
from jaxquant._types.qparams import Shape
from jaxquant._weights.factors import Axes, Factor, as_axes, joined, shape_of

STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class WeightView(abc.ABC):
    axes: Axes = dataclasses.field(metadata=STATIC)
    # The steps that changed its type, and that its floats must go through.
    casts: tuple[Equation, ...] = dataclasses.field(metadata=STATIC)

    @property
    def shape(self) -> Shape:
        return shape_of(self.axes)

    def reshape(self, shape: Shape) -> Self | None:
        axes = as_axes(joined(self.axes), shape)
        return None if axes is None else dataclasses.replace(self, axes=axes)

    def transpose(self, order: Sequence[int]) -> Self:
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in order))

    def cast(self, floats: jax.Array) -> jax.Array:
        for eqn in self.casts:
            floats = eqn.primitive.bind(floats, **eqn.params)
        return floats

    @abc.abstractmethod
    def decode(self) -> jax.Array:
        """Its floats."""

    @abc.abstractmethod
    def is_stacked(self, axis: int) -> bool:
        """Whether each index on this axis has whole matrices."""

    @abc.abstractmethod
    def take(self, axis: int, indices: Any) -> Self:
        """Puts the axes of `indices`, which are in range, in the place of a stacked axis."""

    @abc.abstractmethod
    def look_up(self, axis: int, indices: jax.Array) -> jax.Array | None:
        """The floats at `indices`, whose axes come first. None if that would decode them all."""

    @abc.abstractmethod
    def kernel_form(self, product: "Product") -> Hashable | None:
        """Equal for products of the same rows that one call can serve. None if none can."""


class Product(NamedTuple):
    """A `dot_general` of rows and a view."""

    eqn: Equation
    view: WeightView
    side: int  # of the view, among the operands

    def axes_of(self, side: int) -> tuple[Sequence[int], ...]:
        """An operand's batch axes, free axes and contracted axes."""
        contracted, batch = (tuple(pair[side]) for pair in self.eqn.params["dimension_numbers"])
        axes = range(len(self.eqn.inputs[side].shape))
        return batch, tuple(axis for axis in axes if axis not in batch + contracted), contracted

    @property
    def factors(self) -> tuple[list[Factor], ...]:
        """Those of the view's batch axes, free axes and contracted axes."""
        return tuple(joined(self.view.axes[i] for i in axes) for axes in self.axes_of(self.side))


def decoded(value: Any) -> Any:
    return value.decode() if isinstance(value, WeightView) else value
