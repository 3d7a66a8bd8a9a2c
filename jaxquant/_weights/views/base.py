"""The base classes of views, and the descriptions of their products and shards."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

import jax
from jax.sharding import PartitionSpec

from jaxquant._runtime.sharding import axis_names
from jaxquant._tracing.factors import Axes, Factor, as_axes, joined, shape_of
from jaxquant._tracing.program import Equation
from jaxquant._types.qparams import Shape

STATIC = {"static": True}
_Class = TypeVar("_Class")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree_dataclass(cls: type[_Class]) -> type[_Class]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


class Product(NamedTuple):
    """A product of activations, which are called its rows, and a view.

    The axes of the rows are the batch axes, their free axes and the contracted ones. Those of the
    view are the batch axes, the contracted ones and its free axes. The result has the batch axes,
    the rows' free axes and the view's.
    """

    rows: jax.Array
    view: Any
    batch: int  # the number of batch axes
    contracted: int  # the number of contracted axes
    dtype: Any

    def axis_of_rows(self, axis: int) -> int | None:
        """Returns the rows' axis that is paired with an axis of the view, if there is one."""
        if axis >= self.batch + self.contracted:
            return None
        return axis if axis < self.batch else axis + self.free

    def axis_of_result(self, axis: int) -> int | None:
        """Returns the result's axis that an axis of the view becomes, unless it is contracted."""
        if axis < self.batch + self.contracted:
            return axis if axis < self.batch else None
        return axis - self.contracted + self.free

    @property
    def free(self) -> int:
        """Returns the number of the rows' free axes."""
        return self.rows.ndim - self.batch - self.contracted

    @property
    def factors(self) -> tuple[list[Factor], ...]:
        """Returns the factors of a WeightView's batch axes, contracted axes and free axes."""
        axes, end = self.view.axes, self.batch + self.contracted
        return joined(axes[: self.batch]), joined(axes[self.batch : end]), joined(axes[end:])


class Terms(NamedTuple):
    """The products that the kernel must compute, and the function that combines their results."""

    products: list[Product]
    combine: Callable[[list[jax.Array]], jax.Array]

    def then(self, function: Callable[[jax.Array], jax.Array]) -> "Terms":
        return Terms(self.products, lambda results: function(self.combine(results)))


@dataclasses.dataclass(frozen=True, eq=False)
class View(abc.ABC):
    """Stands for an array of floats. A method returns None where the floats must be decoded."""

    # The equations that changed its type, which are applied to its floats when it is decoded.
    casts: tuple[Equation, ...] = dataclasses.field(default=(), kw_only=True, metadata=STATIC)

    @property
    @abc.abstractmethod
    def shape(self) -> Shape: ...

    @abc.abstractmethod
    def reshape(self, shape: Shape) -> "View | None": ...

    @abc.abstractmethod
    def transpose(self, order: Sequence[int]) -> "View | None": ...

    @abc.abstractmethod
    def decode(self) -> jax.Array:
        """Returns the floats that the view stands for."""

    @abc.abstractmethod
    def is_stacked(self, axis: int) -> bool:
        """Returns whether each index on this axis selects whole matrices."""

    @abc.abstractmethod
    def take(self, axis: int, indices: Any) -> Any:
        """Indexes a stacked axis, which the axes of `indices` replace. They must be in range."""

    def look_up(self, axis: int, indices: jax.Array) -> jax.Array | None:
        """Returns the floats at `indices`, with the axes of those first."""
        return None

    @abc.abstractmethod
    def terms(self, product: Product) -> Terms | None:
        """Says how the kernel computes a product with this view."""

    def stack_size(self, axis: int, start: int, size: int) -> int:
        """Returns into how many stacked parts an axis divides, given the slice that is wanted."""
        return 1

    def enter_shards(self, spec: PartitionSpec, mesh: Any) -> "Shards | None":
        """Prepares the view to enter a `shard_map` that splits its floats by `spec`."""
        return None

    def cast(self, floats: jax.Array) -> jax.Array:
        """Applies the casts that the view has recorded to its decoded floats."""
        for eqn in self.casts:
            floats = eqn.primitive.bind(floats, **eqn.params)
        return floats


class Shards(NamedTuple):
    """Arrays for a `shard_map`, their specs, and the function from their shards to a view."""

    arrays: Any
    specs: Any
    as_local: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class WeightView(View):
    """A view of one weight, which knows what each factor of its axes counts."""

    axes: Axes = dataclasses.field(metadata=STATIC)

    @property
    def shape(self) -> Shape:
        return shape_of(self.axes)

    def reshape(self, shape: Shape) -> Self | None:
        axes = as_axes(joined(self.axes), shape)
        return None if axes is None else dataclasses.replace(self, axes=axes)

    def transpose(self, order: Sequence[int]) -> Self:
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in order))

    def terms(self, product: Product) -> Terms | None:
        return None if self.kernel_form(product) is None else Terms([product], lambda ys: ys[0])

    @abc.abstractmethod
    def kernel_form(self, product: Product) -> Hashable | None:
        """Returns a key for the kernel's call, or None if no kernel fits.

        Products with the same rows and the same key can share a call.
        """

    @abc.abstractmethod
    def multiply(self, products: Sequence[Product]) -> list[jax.Array]:
        """Computes products that share their rows and this view's `kernel_form`."""

    def note(self, eqn: Equation, is_decoded: bool) -> None:
        """Is called with each equation that multiplies the view, or that decodes it."""


def enter_shards(value: Any, spec: PartitionSpec, mesh: Any) -> Shards | None:
    """Prepares a view or an array to enter a `shard_map`."""
    shards = value.enter_shards(spec, mesh) if isinstance(value, View) else None
    if shards is None and not (isinstance(value, View) and axis_names(tuple(spec))):
        return Shards(value, PartitionSpec() if isinstance(value, View) else spec, lambda x: x)
    return shards


def enter_together(
    values: Sequence[Any], specs: Sequence[PartitionSpec], mesh: Any, rebuild: Callable[..., Any]
) -> Shards | None:
    """Prepares the parts of a view, from whose shards `rebuild` makes the local view."""
    found = (enter_shards(value, spec, mesh) for value, spec in zip(values, specs, strict=True))
    if len(each := [shards for shards in found if shards is not None]) < len(values):
        return None
    return Shards(
        [shards.arrays for shards in each],
        [shards.specs for shards in each],
        lambda local: rebuild(*(x.as_local(own) for x, own in zip(each, local, strict=True))),
    )


def decode_if_view(value: Any) -> Any:
    return value.decode() if isinstance(value, View) else value


def weight_views(value: Any) -> list[WeightView]:
    """Returns the views of single weights that a value is made of."""
    leaves = jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, WeightView))
    return [leaf for leaf in leaves if isinstance(leaf, WeightView)]
