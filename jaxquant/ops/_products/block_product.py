"""The product of float rows and packed weights, which quantizes the rows on their way in."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import multiply, narrow, widen
from jaxquant._runtime.primitive import Operation, tangent_of
from jaxquant._runtime.sharding import vary_alike
from jaxquant._types.qparams import Shape
from jaxquant.ops._products.cuda import BLOCKS
from jaxquant.ops._products.float_rows import as_blocks, quantize_blocks, split_outliers
from jaxquant.ops._shared.operands import to_rank
from jaxquant.ops.formats.block_panels import (
    Matrices,
    block_shape,
    centred_blocks,
    from_parameter_panels,
    split_parameters,
    to_reals,
)

# The most products that one call of the kernel takes.
MAX_PRODUCTS = 4
# Up to this depth, a block's sum is exact in float32, in which XLA's product is far faster.
_MAX_FLOAT_DEPTH = 512
_OWN_AXES = 4  # The last axes of each operand, which are not batch axes.


class Multiplier(NamedTuple):
    """The right operand of a product. `choice` and `bias` broadcast against the rows' axes."""

    matrices: Matrices
    choice: Any  # the index of a matrix in the stack
    bias: jax.Array | None = None  # float32, with a further axis of columns


def block_products(x: jax.Array, multipliers: Sequence[Multiplier], dtype: Any) -> list[jax.Array]:
    """Multiplies rows, (..., depth), by matrices of one form. The rows are quantized once."""
    operands: list[Any] = [jnp.expand_dims(x, (-4, -3, -2))]
    ones = (1,) * _OWN_AXES
    for matrices, choice, bias in multipliers:
        operands += [
            matrices.values,
            matrices.scale,
            np.zeros(ones, np.int8) if matrices.zero_point is None else matrices.zero_point,
            jnp.asarray(choice, np.int32).reshape(*np.shape(choice), *ones),
            np.zeros(ones, np.float32) if bias is None else jnp.expand_dims(bias, (-4, -3, -2)),
        ]
    rank = max(operand.ndim for operand in operands)
    results = _operation(
        *(to_rank(operand, rank) for operand in operands),
        bits=multipliers[0].matrices.bits,
        columns=tuple(multiplier.matrices.columns for multiplier in multipliers),
        dtype=np.dtype(dtype),
    )
    return [result.squeeze((-4, -3, -2)) for result in results]


def _batch_of(operands: Sequence[Any]) -> Shape:
    return jnp.broadcast_shapes(*(operand.shape[:-_OWN_AXES] for operand in operands))


def _each_product(operands: Sequence[jax.Array]) -> Iterator[Sequence[jax.Array]]:
    """Yields the values, scales, zero points, choice and bias of each product."""
    return (operands[first : first + 5] for first in range(0, len(operands), 5))


def _with_chosen(product: Callable[..., jax.Array], operands: Sequence[jax.Array]) -> jax.Array:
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


def _as_result(total: jax.Array, batch: Shape) -> jax.Array:
    return jnp.expand_dims(jnp.broadcast_to(total, (*batch, total.shape[-1])), (-4, -3, -2))


def _add_block(total: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
    codes, row_scale, weights, scale = block
    exact = np.float32 if codes.shape[-1] <= _MAX_FLOAT_DEPTH else np.int32
    sums = jnp.einsum(
        "...k,...kn->...n", codes.astype(exact), weights.astype(exact), precision="highest"
    )
    return total + multiply(sums.astype(np.float32), multiply(row_scale, scale)), None


def _definition(
    x: jax.Array, *operands: jax.Array, bits: int, columns: tuple[int, ...], dtype: np.dtype
) -> list[jax.Array]:
    batch, blocks = _batch_of([x, *operands]), block_shape(operands[0], operands[1], bits)
    rows = as_blocks(widen(x.squeeze((-4, -3, -2))), *blocks)
    parts = list(map(quantize_blocks, split_outliers(rows)))

    def product(count: int, values: jax.Array, scale: jax.Array, zero_point: Any) -> jax.Array:
        scale, zero_point = split_parameters(scale, zero_point)
        weights = centred_blocks(values, zero_point, scale.shape[-2], bits)[..., :count]
        scale = from_parameter_panels(scale)[..., :count]
        total, _ = vary_alike([jnp.zeros((*batch, count), np.float32), x])
        for part in parts:
            by_block = tuple(jnp.moveaxis(a, len(batch), 0) for a in (*part, weights, scale))
            total, _ = jax.lax.scan(_add_block, total, by_block)
        return total

    return [
        _as_result(narrow(_with_chosen(functools.partial(product, count), own), dtype), batch)
        for own, count in zip(_each_product(operands), columns, strict=True)
    ]


def _in_float(
    x: jax.Array, *operands: jax.Array, bits: int, columns: tuple[int, ...], dtype: np.dtype
) -> list[jax.Array]:
    """Computes the products in float32 without quantizing the rows, which gives the gradients."""
    batch, rows = _batch_of([x, *operands]), x.squeeze((-4, -3, -2)).astype(np.float32)

    def product(count: int, *leaves: Any) -> jax.Array:
        weights = to_reals(*leaves, bits=bits)[..., : x.shape[-1], :count]
        return jnp.einsum("...k,...kn->...n", rows, weights)

    return [
        _as_result(_with_chosen(functools.partial(product, count), own).astype(dtype), batch)
        for own, count in zip(_each_product(operands), columns, strict=True)
    ]


def _sketch(*operands: Any, bits: int, columns: tuple[int, ...], dtype: np.dtype) -> Any:
    return [((*_batch_of(operands), 1, 1, 1, count), dtype) for count in columns]


_operation = Operation(
    "block_product",
    _definition,
    version=2,
    sketch=_sketch,
    multiple_results=True,
    roles="####->####",
    cuda_kernel=BLOCKS,
    implied=("columns",),
    whole_axes=_OWN_AXES,
)
_operation.define_jvp(tangent_of(_in_float))
