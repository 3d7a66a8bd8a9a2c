"""Views of a weight's slice, of joined weights and of a scaled one.

A product with one is a product with the weights themselves, whose rows or result are adjusted.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxquant._runtime.sharding import vary_alike
from jaxquant._types.qparams import Shape
from jaxquant._weights.views.base import (
    STATIC,
    Product,
    Shards,
    Terms,
    View,
    decode_if_view,
    enter_together,
    pytree_dataclass,
)
from jaxquant._weights.views.products import terms_of


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _reshaped_axis(old: Shape, axis: int, new: Shape, cuts: Sequence[int]) -> tuple[Any, ...]:
    """Returns the axis of `new` that starts where `axis` does, and the places of `cuts` on it."""
    for place in reversed(range(len(new))):
        inner, scaled = math.prod(new[place + 1 :]), [math.prod(old[axis + 1 :]) * n for n in cuts]
        if math.prod(new[:place]) == math.prod(old[:axis]) and not any(n % inner for n in scaled):
            return place, [n // inner for n in scaled]
    return None, []


def _mesh_axes_of(spec: PartitionSpec, axis: int) -> Any:
    return spec[axis] if axis < len(spec) else None


def _after_take(own: int, axis: int, indices: Any) -> int:
    """Returns where an axis goes when the axes of `indices` replace another."""
    return own + (indices.ndim - 1 if axis < own else 0)


@pytree_dataclass
class SlicedView(View):
    """The range from `start` to `stop` of one axis, which cuts through the weight's matrices."""

    whole: View
    axis: int = dataclasses.field(metadata=STATIC)
    start: int = dataclasses.field(metadata=STATIC)
    stop: int = dataclasses.field(metadata=STATIC)

    @property
    def shape(self) -> Shape:
        return _resized(self.whole.shape, self.axis, self.stop - self.start)

    def reshape(self, shape: Shape) -> Self | None:
        cuts = self.start, self.stop, self.whole.shape[self.axis]
        axis, cuts = _reshaped_axis(self.shape, self.axis, shape, cuts)
        if axis is None or math.prod(shape) != math.prod(self.shape):
            return None
        whole = self.whole.reshape(_resized(shape, axis, cuts[2]))
        if whole is None:
            return None
        return dataclasses.replace(self, whole=whole, axis=axis, start=cuts[0], stop=cuts[1])

    def transpose(self, order: Sequence[int]) -> Self | None:
        if (whole := self.whole.transpose(order)) is None:
            return None
        return dataclasses.replace(self, whole=whole, axis=list(order).index(self.axis))

    def decode(self) -> jax.Array:
        return self.cast(self._slice(self.whole.decode(), self.axis))

    def is_stacked(self, axis: int) -> bool:
        return self.whole.is_stacked(axis)

    def enter_shards(self, spec: PartitionSpec, mesh: Any) -> Shards | None:
        if _mesh_axes_of(spec, self.axis) is not None:
            return None
        return enter_together(
            [self.whole], [spec], mesh, lambda x: dataclasses.replace(self, whole=x)
        )

    def take(self, axis: int, indices: Any) -> View:
        if axis == self.axis:
            taken = self.whole.take(axis, indices + self.start)
            return dataclasses.replace(taken, casts=taken.casts + self.casts)
        own = _after_take(self.axis, axis, indices)
        return dataclasses.replace(self, whole=self.whole.take(axis, indices), axis=own)

    def look_up(self, axis: int, indices: jax.Array) -> jax.Array | None:
        if axis != self.axis:
            return None
        rows = self.whole.look_up(axis, indices + self.start)
        return None if rows is None else self.cast(rows)

    def terms(self, product: Product) -> Terms | None:
        rows, result_axis = product.rows, product.axis_of_result(self.axis)
        if (axis := product.axis_of_rows(self.axis)) is not None:
            widths = [(0, 0)] * rows.ndim
            widths[axis] = self.start, self.whole.shape[self.axis] - self.stop
            rows = jnp.pad(rows, widths)
        terms = terms_of(product._replace(rows=rows, view=self.whole))
        if terms is None or result_axis is None:
            return terms
        return terms.then(lambda result: self._slice(result, result_axis))

    def _slice(self, array: jax.Array, axis: int) -> jax.Array:
        return jax.lax.slice_in_dim(array, self.start, self.stop, axis=axis)


@pytree_dataclass
class JoinedView(View):
    """The concatenation of views, and perhaps of weights that stayed in float."""

    parts: tuple[Any, ...]
    axis: int = dataclasses.field(metadata=STATIC)

    @property
    def _sizes(self) -> list[int]:
        return [part.shape[self.axis] for part in self.parts]

    @property
    def shape(self) -> Shape:
        return _resized(self.parts[0].shape, self.axis, sum(self._sizes))

    def _of(self, parts: Sequence[Any], axis: int) -> Self | None:
        if any(part is None for part in parts):
            return None
        return dataclasses.replace(self, parts=tuple(parts), axis=axis)

    def reshape(self, shape: Shape) -> Self | None:
        axis, sizes = _reshaped_axis(self.shape, self.axis, shape, self._sizes)
        if axis is None or math.prod(shape) != math.prod(self.shape):
            return None
        pairs = zip(self.parts, sizes, strict=True)
        return self._of([part.reshape(_resized(shape, axis, size)) for part, size in pairs], axis)

    def transpose(self, order: Sequence[int]) -> Self | None:
        parts = [part.transpose(tuple(order)) for part in self.parts]
        return self._of(parts, list(order).index(self.axis))

    def decode(self) -> jax.Array:
        return self.cast(jnp.concatenate(list(map(decode_if_view, self.parts)), self.axis))

    def is_stacked(self, axis: int) -> bool:
        are_stacked = (isinstance(part, View) and part.is_stacked(axis) for part in self.parts)
        return axis != self.axis and all(are_stacked)

    def enter_shards(self, spec: PartitionSpec, mesh: Any) -> Shards | None:
        if _mesh_axes_of(spec, self.axis) is not None:
            return None
        specs = [spec] * len(self.parts)
        return enter_together(self.parts, specs, mesh, lambda *parts: self._of(parts, self.axis))

    def take(self, axis: int, indices: Any) -> Self | None:
        parts = [part.take(axis, indices) for part in self.parts]
        return self._of(parts, _after_take(self.axis, axis, indices))

    def terms(self, product: Product) -> Terms | None:
        of_rows, of_result = product.axis_of_rows(self.axis), product.axis_of_result(self.axis)
        rows = [product.rows] * len(self.parts)
        if of_rows is not None:
            rows = list(jax.lax.split(product.rows, self._sizes, of_rows))
        dtype = product.dtype if of_result is not None else _at_least_float32(product.dtype)
        found = [
            terms_of(product._replace(rows=own, view=part, dtype=dtype))
            for own, part in zip(rows, self.parts, strict=True)
        ]
        if len(each := [terms for terms in found if terms is not None]) < len(found):
            return None

        def combine(results: list[jax.Array]) -> jax.Array:
            rest = iter(results)
            parts = [x.combine(list(itertools.islice(rest, len(x.products)))) for x in each]
            if of_result is None:
                return sum(parts[1:], parts[0]).astype(product.dtype)
            return jnp.concatenate(parts, of_result)

        return Terms([product for terms in each for product in terms.products], combine)


@pytree_dataclass
class ScaledView(View):
    """A view that is multiplied or divided by a smaller array of the same rank."""

    unscaled: View
    factor: jax.Array
    divides: bool = dataclasses.field(metadata=STATIC)

    @property
    def shape(self) -> Shape:
        return self.unscaled.shape

    def _of(self, unscaled: View | None, factor: jax.Array) -> Self | None:
        if unscaled is None:
            return None
        return dataclasses.replace(self, unscaled=unscaled, factor=factor)

    def _scale(self, array: jax.Array, factor: jax.Array) -> jax.Array:
        array, factor = vary_alike([array, factor.astype(array.dtype)])
        return array / factor if self.divides else array * factor

    def reshape(self, shape: Shape) -> Self | None:
        """Reshapes the view and its factor, or returns None if that would repeat the factor."""
        varying = [axis for axis, size in enumerate(self.factor.shape) if size != 1]
        spans = [(math.prod(self.shape[:i]), math.prod(self.shape[: i + 1])) for i in varying]
        sizes = [
            size if any(low <= math.prod(shape[:i]) <= high // size for low, high in spans) else 1
            for i, size in enumerate(shape)
        ]
        if math.prod(sizes) != self.factor.size:
            return None
        return self._of(self.unscaled.reshape(shape), self.factor.reshape(sizes))

    def transpose(self, order: Sequence[int]) -> Self | None:
        return self._of(self.unscaled.transpose(order), self.factor.transpose(tuple(order)))

    def decode(self) -> jax.Array:
        return self.cast(self._scale(self.unscaled.decode(), self.factor))

    def is_stacked(self, axis: int) -> bool:
        return self.unscaled.is_stacked(axis)

    def enter_shards(self, spec: PartitionSpec, mesh: Any) -> Shards | None:
        own = (
            None if size == 1 else _mesh_axes_of(spec, i)
            for i, size in enumerate(self.factor.shape)
        )
        return enter_together(
            [self.unscaled, self.factor], [spec, PartitionSpec(*own)], mesh, self._of
        )

    def take(self, axis: int, indices: Any) -> Self | None:
        factor = jnp.take(self.factor, indices, axis, mode="clip")
        return self._of(self.unscaled.take(axis, indices), factor)

    def look_up(self, axis: int, indices: jax.Array) -> jax.Array | None:
        if (rows := self.unscaled.look_up(axis, indices)) is None:
            return None
        factor = jnp.take(jnp.moveaxis(self.factor, axis, 0), indices, 0, mode="clip")
        return self.cast(self._scale(rows, factor))

    def terms(self, product: Product) -> Terms | None:
        varying = [axis for axis, size in enumerate(self.factor.shape) if size != 1]
        sizes, ones, end = (
            self.factor.shape,
            (1,) * product.free,
            product.batch + product.contracted,
        )
        unscaled = product._replace(view=self.unscaled)
        if all(product.axis_of_result(axis) is not None for axis in varying):
            factor = self.factor.reshape(*sizes[: product.batch], *ones, *sizes[end:])
            terms = terms_of(unscaled._replace(dtype=_at_least_float32(product.dtype)))
            return terms and terms.then(lambda y: self._scale(y, factor).astype(product.dtype))
        if all(product.axis_of_rows(axis) is not None for axis in varying):
            factor = self.factor.reshape(
                *sizes[: product.batch], *ones, *sizes[product.batch : end]
            )
            rows = product.rows.astype(_at_least_float32(product.rows.dtype))
            return terms_of(unscaled._replace(rows=self._scale(rows, factor)))
        return None


def _at_least_float32(dtype: Any) -> np.dtype:
    return np.dtype(dtype if np.dtype(dtype).itemsize > 2 else np.float32)
