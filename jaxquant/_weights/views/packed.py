"""The view of a weight that is held as a stack of matrices, whose products run on the kernel."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxquant._runtime.sharding import axis_names, on_automatic_mesh
from jaxquant._tracing.factors import (
    Axes,
    Factor,
    aligned,
    as_axes,
    joined,
    row_major,
    sizes,
    with_role,
)
from jaxquant._types.arguments import FLOAT_DTYPES, is_concrete
from jaxquant._types.qparams import Shape
from jaxquant._weights.views.base import STATIC, Product, Shards, WeightView, pytree_dataclass
from jaxquant._weights.views.matrices import MatrixStack
from jaxquant._weights.views.stored_order import arranged, in_stored_order, split_by_spec
from jaxquant.ops.formats.packed import COLUMN, DEPTH, SHARD, STACK, Arrangement


@pytree_dataclass
class PackedView(WeightView):
    matrices: MatrixStack
    # The indices of the matrices still in view, laid out by the stack's factors. So the kernel
    # finds a layer of a stack by its index, where a slice would be a copy.
    choice: Any
    dtype: str = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, matrices: MatrixStack, arrangement: Arrangement, shape: Shape, dtype: str) -> Self:
        axes = as_axes(factors := row_major(arrangement), shape)
        assert axes is not None
        return cls(axes, matrices, np.arange(math.prod(sizes(with_role(STACK, factors)))), dtype)

    @property
    def _shards(self) -> list[Factor]:
        """Returns the factors that count shards, in the order in which the matrices have them."""
        return in_stored_order(with_role(SHARD, joined(self.axes)))

    def _specs_of(self, axes: Axes) -> list[Any]:
        """Returns the explicit mesh axes that split each of `axes`, where those lead the axis."""
        names, stride = {}, math.prod(sizes(self._shards))
        sharding = jax.typeof(jax.tree.leaves(self.matrices)[0]).sharding
        for name in axis_names(sharding.spec[0]) if self._shards else ():
            names[name] = stride = stride // sharding.mesh.shape[name]
        return [
            tuple(
                name
                for factor in _leading(SHARD, axis)
                for name, own in names.items()
                if factor.stride <= own < factor.stride * factor.size
            )
            or None
            for axis in axes
        ]

    def decode(self) -> jax.Array:
        def floats(matrices: MatrixStack, choice: Any) -> jax.Array:
            return arranged(matrices.decode(choice), joined(self.axes)).reshape(self.shape)

        spec = PartitionSpec(*self._specs_of(self.axes))
        found = on_automatic_mesh(floats, spec, self.matrices, self.choice)
        return self.cast(found.astype(self.dtype))

    def is_stacked(self, axis: int) -> bool:
        return all(factor.role == STACK for factor in self.axes[axis])

    def stack_size(self, axis: int, start: int, size: int) -> int:
        return math.prod(sizes(_leading(STACK, self.axes[axis])))

    def take(self, axis: int, indices: Any) -> Self:
        others = self.axes[:axis] + self.axes[axis + 1 :]
        kept = with_role(STACK, joined(others))
        table = arranged(self.choice, [*self.axes[axis], *kept]).reshape(self.shape[axis], -1)
        if is_concrete(table) and is_concrete(indices):
            choice: Any = np.asarray(table)[np.asarray(indices)]
        elif is_concrete(table) and np.array_equal(table[:, 0], range(table.size)):
            choice = indices  # The commonest case needs no gather.
        else:
            choice = on_automatic_mesh(_rows_at, PartitionSpec(), table, indices)
        fresh = row_major([(STACK, size) for size in (*indices.shape, *sizes(kept))])
        renamed = dict(zip(kept, fresh[indices.ndim :], strict=True))
        axes = [tuple(renamed.get(factor, factor) for factor in factors) for factors in others]
        axes[axis:axis] = [() if new.size == 1 else (new,) for new in fresh[: indices.ndim]]
        matrices = self.matrices.among(choice if is_concrete(choice) else table)
        return dataclasses.replace(self, axes=tuple(axes), matrices=matrices, choice=choice.ravel())

    def look_up(self, axis: int, indices: jax.Array) -> jax.Array | None:
        others, own = self.axes[:axis] + self.axes[axis + 1 :], self.axes[axis]
        shards, columns = _leading(SHARD, own), self.matrices.columns
        is_in_order = as_axes(own[len(shards) :], (columns,)) == ((Factor(COLUMN, columns, 1),),)
        if not is_in_order or any(factor.role not in (SHARD, DEPTH) for factor in joined(others)):
            return None
        shape = (*indices.shape, *self.shape[:axis], *self.shape[axis + 1 :])

        def floats(matrices: MatrixStack, choice: Any, indices: jax.Array) -> jax.Array:
            places = indices % columns if shards else indices
            found = jnp.moveaxis(matrices.decode_columns(choice[0], places), -2, 0)
            found = arranged(found, [*shards, *joined(others)], indices.shape)
            if shards:  # Each shard gives the rows that it holds, and zeros for the others.
                found = found.reshape(len(indices), math.prod(sizes(shards)), -1)
                is_held = jnp.arange(found.shape[1])[None] == indices[:, None] // columns
                found = jnp.where(is_held[..., None], found, 0).sum(1)
            return found.reshape(shape)

        spec = PartitionSpec(*jax.typeof(indices).sharding.spec)
        found = on_automatic_mesh(floats, spec, self.matrices, self.choice, indices.ravel())
        return self.cast(found.astype(self.dtype))

    def enter_shards(self, spec: PartitionSpec, mesh: Any) -> Shards | None:
        names, local_axes = split_by_spec(self.axes, spec, mesh)
        if local_axes is None or any(factor.role != SHARD for factor in names):
            return None
        kept = in_stored_order(with_role(SHARD, joined(local_axes)))
        factors = in_stored_order([*names, *kept])
        renamed = dict(zip(kept, row_major([(SHARD, size) for size in sizes(kept)]), strict=True))
        axes = tuple(tuple(renamed.get(factor, factor) for factor in xs) for xs in local_axes)
        split = PartitionSpec(*map(names.get, factors))

        def as_local(arrays: Any) -> PackedView:
            matrices = arrays[0].with_shards((math.prod(sizes(kept)),) if kept else ())
            return dataclasses.replace(self, axes=axes, matrices=matrices, choice=arrays[1])

        matrices = on_automatic_mesh(lambda x: x.with_shards(sizes(factors)), split, self.matrices)
        return Shards((matrices, self.choice), (split, PartitionSpec()), as_local)

    def kernel_form(self, product: Product) -> Hashable | None:
        batch, contracted, free = product.factors
        fits = (
            {factor.role for factor in batch} <= {SHARD, STACK}
            and {factor.role for factor in contracted} <= {SHARD, DEPTH}
            and not with_role(DEPTH, free)
            and {product.rows.dtype, np.dtype(product.dtype)} <= set(FLOAT_DTYPES)
        )
        stack = sizes(in_stored_order(with_role(STACK, free)))
        factors = tuple(batch), tuple(contracted), tuple(self._shards), stack
        return (self.matrices.form, factors, product[2:]) if fits else None

    def multiply(self, products: Sequence[Product]) -> list[jax.Array]:
        first, shards = products[0], self._shards
        batch, contracted, _ = first.factors
        row_axes = range(first.free)
        row_sizes = first.rows.shape[first.batch :][: first.free]

        # The kernel's batch axes count the shards, the batch, the rows, and the matrices that
        # multiply the same rows. Each axis is labelled by its factor, and one of rows by a number.
        def labels_of(product: Product) -> list[Any]:
            stack = in_stored_order(with_role(STACK, product.factors[2]))
            return [*shards, *with_role(STACK, batch), *row_axes, *stack]

        labels, depth = labels_of(first), in_stored_order(with_role(DEPTH, contracted))
        rows = first.rows.reshape(*sizes(batch), *row_sizes, *sizes(contracted))
        rows = aligned(rows, [*batch, *row_axes, *contracted], [*labels, *depth])
        rows = rows.reshape(*rows.shape[: len(labels)], math.prod(sizes(depth)))

        def multiplier(product: Product) -> tuple[MatrixStack, Any]:
            stack = with_role(STACK, joined(product.view.axes))
            choice = aligned(arranged(product.view.choice, stack), stack, labels_of(product))
            lead = (*sizes(shards), *(1,) * (len(labels) - len(shards))) if shards else ()
            return product.view.matrices.with_shards(lead), choice

        # The parts of a sliced weight all need the same product.
        keys = [_identity(product.view) for product in products]
        distinct = dict(zip(keys, products, strict=True))
        summed = tuple(labels.index(factor) for factor in with_role(SHARD, contracted))
        multipliers = list(map(multiplier, distinct.values()))
        found = self.matrices.multiply(rows, multipliers, np.float32 if summed else first.dtype)
        results = dict(zip(distinct, found, strict=True))

        def as_result(product: Product, result: jax.Array) -> jax.Array:
            free = product.factors[2]
            columns = with_role(COLUMN, free)
            result = result.sum(summed) if summed else result
            result = arranged(result, columns, result.shape[:-1])
            kept = [label for label in labels_of(product) if label not in contracted]
            result = aligned(result, [*kept, *columns], [*batch, *row_axes, *free])
            own = product.view.shape[product.batch + product.contracted :]
            return result.reshape(*first.rows.shape[: first.batch], *row_sizes, *own).astype(
                first.dtype
            )

        return [as_result(x, results[key]) for x, key in zip(products, keys, strict=True)]


def _leading(role: str, factors: Sequence[Factor]) -> Sequence[Factor]:
    """Returns the outermost factors of an axis, as far as they have this role."""
    return factors[: next((i for i, x in enumerate(factors) if x.role != role), len(factors))]


def _rows_at(table: Any, indices: Any) -> jax.Array:
    return jnp.asarray(table).at[indices].get(mode="clip", wrap_negative_indices=False)


def _identity(view: PackedView) -> Hashable:
    """Returns a key that is equal for views that are known to hold the same matrices."""
    choice = view.choice.tobytes() if isinstance(view.choice, np.ndarray) else id(view.choice)
    return id(view.matrices), choice
