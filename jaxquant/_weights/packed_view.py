"""The view of packed weights, whose products run on the kernel."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.arguments import FLOAT_DTYPES
from jaxquant._weights.factors import (
    Factor,
    arranged,
    as_axes,
    joined,
    row_major,
    sizes,
    stored_order,
    with_role,
)
from jaxquant._weights.views import STATIC, Product, WeightView
from jaxquant.ops._products.block_product import Multiplier, block_products
from jaxquant.ops._products.float_rows import ROW_TYPE
from jaxquant.ops._products.layer import max_depth
from jaxquant.ops.formats.block_panels import Matrices
from jaxquant.ops.formats.packed import (
    COLUMN,
    DEPTH,
    FORMATS,
    STACK,
    PackedWeights,
    arrangement_of,
    sizes_of,
    stack_of,
)


def view_of(w: PackedWeights) -> "PackedView | jax.Array":
    """Returns a view of `w`, or floats if no kernel takes it, as when int32 sums could overflow."""
    arrangement, as_matrices = arrangement_of(w), FORMATS[w.format].as_matrices
    depth = w.block_size or sizes_of(arrangement or ())[1]
    if not (arrangement and as_matrices) or depth > max_depth(ROW_TYPE, w.qtype):
        return w.unpack().dequantize()
    stack, matrices = stack_of(w), as_matrices(w)
    factors = row_major([*((STACK, size) for size in stack), *arrangement])
    axes = as_axes(factors, (*stack, *w.shape))
    assert axes is not None
    return PackedView(axes, (), matrices, np.arange(len(matrices.values)), w.float_dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedView(WeightView):
    matrices: Matrices
    # The indices of the matrices still in view, laid out by the stack's factors. So the kernel
    # finds a layer of a stack by its index, where a slice would be a copy.
    choice: Any
    dtype: str = dataclasses.field(metadata=STATIC)

    def decode(self) -> jax.Array:
        floats = arranged(self.matrices.decode(self.choice), joined(self.axes))
        return self.cast(floats.reshape(self.shape).astype(self.dtype))

    def is_stacked(self, axis: int) -> bool:
        return all(factor.role == STACK for factor in self.axes[axis])

    def take(self, axis: int, indices: Any) -> Self:
        others = self.axes[:axis] + self.axes[axis + 1 :]
        kept = with_role(STACK, joined(others))
        table = arranged(self.choice, [*self.axes[axis], *kept]).reshape(self.shape[axis], -1)
        if isinstance(table, np.ndarray) and isinstance(indices, np.ndarray):
            choice: Any = table[indices]
        elif isinstance(table, np.ndarray) and np.array_equal(table[:, 0], range(table.size)):
            choice = indices  # The commonest case needs no gather.
        else:
            choice = jnp.asarray(table).at[indices].get(mode="clip", wrap_negative_indices=False)
        fresh = row_major([(STACK, size) for size in (*indices.shape, *sizes(kept))])
        renamed = dict(zip(kept, fresh[indices.ndim :], strict=True))
        axes = [tuple(renamed.get(factor, factor) for factor in factors) for factors in others]
        axes[axis:axis] = [() if new.size == 1 else (new,) for new in fresh[: indices.ndim]]
        return dataclasses.replace(self, axes=tuple(axes), choice=choice.ravel())

    def look_up(self, axis: int, indices: jax.Array) -> jax.Array | None:
        others = joined(self.axes[:axis] + self.axes[axis + 1 :])
        all_columns = (Factor(COLUMN, self.matrices.columns, 1),)
        is_in_order = as_axes(self.axes[axis], self.shape[axis : axis + 1]) == (all_columns,)
        if not is_in_order or any(factor.role != DEPTH for factor in others):
            return None
        columns = self.matrices.decode_columns(self.choice[0], indices.ravel())
        rows = arranged(columns, others, indices.shape)
        shape = (*indices.shape, *self.shape[:axis], *self.shape[axis + 1 :])
        return self.cast(rows.reshape(shape).astype(self.dtype))

    def kernel_form(self, product: Product) -> Hashable | None:
        batch, free, contracted = product.factors
        rows, result = product.eqn.inputs[1 - product.position], product.eqn.output
        fits = (
            batch == with_role(STACK, batch)
            and contracted == with_role(DEPTH, contracted)
            and not with_role(DEPTH, free)
            and {rows.dtype, result.dtype} <= set(FLOAT_DTYPES)
        )
        row_axes, stack = product.axes_of(1 - product.position), sizes(_free_stack(product))
        form = self.matrices.form, tuple(contracted), row_axes, stack, result.dtype
        return form if fits else None


def multiply(x: jax.Array, products: Sequence[Product]) -> list[jax.Array]:
    """Computes in one kernel call the products of `x` with views that share a `kernel_form`."""
    first = products[0]
    (batch, free, contracted), depth = first.axes_of(1 - first.position), first.factors[2]
    stack = sizes(_free_stack(first))
    lead = tuple(x.shape[axis] for axis in (*batch, *free))
    rows = x.transpose((*batch, *free, *contracted)).reshape((*lead, *sizes(depth)))
    rows = rows.transpose((*range(len(lead)), *(len(lead) + i for i in stored_order(depth))))
    rows = rows.reshape(*lead, *(1,) * len(stack), math.prod(sizes(depth)))
    choice_shape = (*lead[: len(batch)], *(1,) * len(free), *stack)
    multipliers = [_multiplier(product, choice_shape) for product in products]
    results = block_products(rows, multipliers, first.eqn.output.dtype)
    return [
        _as_dot_result(product, result, len(batch), len(lead))
        for product, result in zip(products, results, strict=True)
    ]


def _free_stack(product: Product) -> list[Factor]:
    """Returns, in memory order, the stack factors whose matrices all multiply the same rows."""
    stack = with_role(STACK, product.factors[1])
    return [stack[i] for i in stored_order(stack)]


def _multiplier(product: Product, choice_shape: tuple[int, ...]) -> Multiplier:
    view = product.view
    assert isinstance(view, PackedView)
    choice = arranged(view.choice, product.factors[0] + _free_stack(product))
    return Multiplier(view.matrices, choice.reshape(choice_shape))


def _as_dot_result(product: Product, result: jax.Array, batch_rank: int, rank: int) -> jax.Array:
    """Transposes, reshapes and shards a kernel's result to match that of the `dot_general`."""
    result = arranged(result, product.factors[1], result.shape[:rank])
    if product.position == 0:
        rows = range(batch_rank, rank)
        result = result.transpose((*range(batch_rank), *range(rank, result.ndim), *rows))
    result = result.reshape(product.eqn.output.shape)
    sharding = product.eqn.params.get("out_sharding")
    return result if sharding is None else jax.reshard(result, sharding)
