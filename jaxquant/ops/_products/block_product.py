"""The product of float rows and packed weights, which quantizes the rows on their way in."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import multiply, narrow, opaque, widen
from jaxquant._runtime.primitive import Operation
from jaxquant._runtime.sharding import vary_alike
from jaxquant.ops._products.block_gradient import tangent_of_products
from jaxquant.ops._products.block_operands import (
    OWN_AXES,
    as_result,
    batch_of,
    each_product,
    with_chosen,
)
from jaxquant.ops._products.cuda_blocks import BLOCKS
from jaxquant.ops._products.float_rows import as_blocks, quantize_blocks, split_outliers
from jaxquant.ops._shared.operands import to_rank
from jaxquant.ops.formats.code_lines import BLOCK_MULTIPLE, Coding
from jaxquant.ops.formats.matrices import Matrices, decode_blocks
from jaxquant.ops.formats.parameter_lines import block_shape

# The most products that one call of the kernel takes.
_MAX_PRODUCTS = 4
# Up to this depth, a block's sum is exact in float32, in which XLA's product is far faster.
_MAX_FLOAT_DEPTH = 512


class Multiplier(NamedTuple):
    """The right operand of a product. `choice` and `bias` broadcast against the rows' axes."""

    matrices: Matrices
    choice: Any  # the index of a matrix in the stack
    bias: jax.Array | None = None  # float32, with a further axis of columns


def block_products(x: jax.Array, multipliers: Sequence[Multiplier], dtype: Any) -> list[jax.Array]:
    """Multiplies rows, (..., depth), by matrices with equal `form`, which share quantized rows."""
    step = _MAX_PRODUCTS if multipliers[0].matrices.order is None else 1
    calls = (multipliers[first : first + step] for first in range(0, len(multipliers), step))
    return [result for own in calls for result in _in_one_call(x, own, dtype)]


def _in_stored_order(x: jax.Array, multiplier: Multiplier) -> jax.Array:
    """Gives rows the shape (..., 1, 1, 1, depth), in the chosen matrices' order of depths."""
    rows, order = jnp.expand_dims(x, (-4, -3, -2)), multiplier.matrices.order
    if order is None:
        return rows
    choice = jnp.asarray(multiplier.choice, np.int32)
    choice = choice.reshape(*choice.shape, *(1,) * OWN_AXES)
    rank = max(rows.ndim, order.ndim, choice.ndim)
    rows, order, choice = (to_rank(array, rank) for array in (rows, order, choice))
    if order.shape[-4] > 1:
        order = jnp.take_along_axis(order, choice.clip(0), -4, mode="clip")
    return jnp.take_along_axis(rows, order, -1, mode="clip")


def _in_one_call(x: jax.Array, multipliers: Sequence[Multiplier], dtype: Any) -> list[jax.Array]:
    operands: list[Any] = [_in_stored_order(x, multipliers[0])]
    ones = (1,) * OWN_AXES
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
        coding=multipliers[0].matrices.coding,
        columns=tuple(multiplier.matrices.columns for multiplier in multipliers),
        dtype=np.dtype(dtype),
    )
    return [result.squeeze((-4, -3, -2)) for result in results]


def _add_block(total: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
    """Adds one block's scaled integer product to `total`, as a step of `scan`."""
    codes, row_scale, weights, scale, offset = block
    exact = np.float32 if codes.shape[-1] <= _MAX_FLOAT_DEPTH else np.int32
    sums = jnp.einsum(
        "...k,...kn->...n", codes.astype(exact), weights.astype(exact), precision="highest"
    )
    term = multiply(sums.astype(np.float32), multiply(row_scale, scale))
    if offset is not None:
        row_sum = codes.sum(-1, np.int32, keepdims=True).astype(np.float32)
        term = opaque(term + multiply(multiply(row_sum, row_scale), offset))
    return total + term, None


def _quantized_rows(x: jax.Array, blocks: int, size: int) -> Iterator[tuple[jax.Array, jax.Array]]:
    """Yields the codes and scales without the outliers, and then those of the outliers."""
    halves = 2 if blocks > 1 and size < BLOCK_MULTIPLE else 1  # Two short blocks share a scale.
    for part in split_outliers(as_blocks(widen(x), blocks // halves, size * halves)):
        codes, scale = quantize_blocks(part)
        yield codes.reshape(*x.shape[:-1], blocks, size), scale.repeat(halves, -2)


def _definition(
    x: jax.Array, *operands: jax.Array, coding: Coding, columns: tuple[int, ...], dtype: np.dtype
) -> list[jax.Array]:
    batch, blocks = batch_of([x, *operands]), block_shape(operands[0], operands[1], coding)
    parts = list(_quantized_rows(x.squeeze((-4, -3, -2)), *blocks))

    def product(count: int, values: jax.Array, scale: jax.Array, zero_point: Any) -> jax.Array:
        codes, parameters = decode_blocks(values, scale, zero_point, coding)
        weights = jax.tree.map(
            lambda a: a[..., :count], (codes, parameters.scale, parameters.offset)
        )
        total, _ = vary_alike([jnp.zeros((*batch, count), np.float32), x])
        for part in parts:
            by_block = jax.tree.map(lambda a: jnp.moveaxis(a, len(batch), 0), (*part, *weights))
            total, _ = jax.lax.scan(_add_block, total, by_block)
        return total

    return [
        as_result(narrow(with_chosen(functools.partial(product, count), own), dtype), batch)
        for own, count in zip(each_product(operands), columns, strict=True)
    ]


def _sketch(*operands: Any, coding: Coding, columns: tuple[int, ...], dtype: np.dtype) -> Any:
    return [((*batch_of(operands), 1, 1, 1, count), dtype) for count in columns]


def _attributes(coding: Coding, **_: Any) -> dict[str, Any]:
    return {"bits": coding.bits, "numbers": coding.as_numbers()}


_operation = Operation(
    "block_product",
    _definition,
    version=3,
    sketch=_sketch,
    multiple_results=True,
    roles="####->####",
    cuda_kernel=BLOCKS,
    attributes=_attributes,
    whole_axes=OWN_AXES,
)
_operation.define_jvp(tangent_of_products)
