"""The operands of a product in blocks, which native/operators/block_product.h describes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._types.qparams import Shape
from jaxquant.ops._shared.operands import to_rank

OWN_AXES = 4  # The last axes of each operand, which are not batch axes.


def batch_of(operands: Sequence[Any]) -> Shape:
    return jnp.broadcast_shapes(*(operand.shape[:-OWN_AXES] for operand in operands))


def each_product(operands: Sequence[jax.Array]) -> Iterator[Sequence[jax.Array]]:
    """Yields the values, scales, zero points, choice and bias of each product."""
    return (operands[first : first + 5] for first in range(0, len(operands), 5))


def with_chosen(product: Callable[..., jax.Array], operands: Sequence[jax.Array]) -> jax.Array:
    """Returns `product(values, scale, zero_point) + bias` for the chosen matrices."""
    *leaves, choice, bias = operands
    count, choices = leaves[0].shape[-4], choice.size

    def product_with(choice: jax.Array) -> jax.Array:
        def choose(leaf: jax.Array) -> jax.Array:
            if leaf.shape[-4] > 1:
                leaf = jnp.take_along_axis(leaf, choice, -4, mode="clip")
            return leaf.squeeze(-4)

        values, scale, zero_point = map(choose, leaves)
        return product(values, scale, zero_point if zero_point.shape[-1] > 1 else None)

    choice, bias = choice.clip(0, count - 1), bias.squeeze((-4, -3, -2))
    if count == 1 or (isinstance(choices, int) and choices <= count):
        return product_with(choice) + bias

    # A copy of a matrix for each of many rows would not fit in memory, so the matrices take turns.
    @jax.checkpoint
    def part(index: jax.Array) -> jax.Array:
        is_chosen = choice.squeeze((-4, -3, -2)) == index
        return jnp.where(is_chosen, product_with(to_rank(index, choice.ndim)), 0)

    indices = jnp.arange(count, dtype=np.int32)
    total, _ = jax.lax.scan(lambda total, i: (total + part(i), None), part(indices[0]), indices[1:])
    return total + bias


def as_result(total: jax.Array, batch: Shape) -> jax.Array:
    """Broadcasts totals to `batch`, and gives them the shape (*batch, 1, 1, 1, columns)."""
    return jnp.expand_dims(jnp.broadcast_to(total, (*batch, total.shape[-1])), (-4, -3, -2))
