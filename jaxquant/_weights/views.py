"""Views, which stand for a weight as long as a function only reshapes, casts or slices it."""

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
    # The equations that changed its type, which are applied to its floats when it is decoded.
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
        """Returns the floats that the view stands for."""

    @abc.abstractmethod
    def is_stacked(self, axis: int) -> bool:
        """Returns whether each index on this axis selects whole matrices."""

    @abc.abstractmethod
    def take(self, axis: int, indices: Any) -> Self:
        """Indexes a stacked axis, which the axes of `indices` replace. They must be in range."""

    @abc.abstractmethod
    def look_up(self, axis: int, indices: jax.Array) -> jax.Array | None:
        """Returns the floats at `indices`, their axes first, or None if all must be decoded."""

    @abc.abstractmethod
    def kernel_form(self, product: "Product") -> Hashable | None:
        """Returns None if no kernel fits. Products of the same rows and form can share a call."""


class Product(NamedTuple):
    """A `dot_general` of a view and a tensor of activations, which are called its rows."""

    eqn: Equation
    view: WeightView
    position: int  # of the view among the operands: 0 or 1

    def axes_of(self, position: int) -> tuple[Sequence[int], ...]:
        """Returns the batch axes, the free axes and the contracted axes of one operand."""
        contracted, batch = (tuple(pair[position]) for pair in self.eqn.params["dimension_numbers"])
        axes = range(len(self.eqn.inputs[position].shape))
        return batch, tuple(axis for axis in axes if axis not in batch + contracted), contracted

    @property
    def factors(self) -> tuple[list[Factor], ...]:
        """Returns the factors of the view's batch axes, free axes and contracted axes."""
        return tuple(joined(self.view.axes[i] for i in xs) for xs in self.axes_of(self.position))


def decoded(value: Any) -> Any:
    return value.decode() if isinstance(value, WeightView) else value
