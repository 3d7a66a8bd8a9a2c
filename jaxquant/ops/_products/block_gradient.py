"""The derivative of a product in blocks, which is that of rows times the decoded weights."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._runtime.primitive import Operation, no_kernel, tangent_of
from jaxquant.ops._products.block_operands import as_result, batch_of, each_product, with_chosen
from jaxquant.ops._products.cuda_blocks import AFTER_DECODING
from jaxquant.ops.formats.code_lines import Coding
from jaxquant.ops.formats.matrices import to_reals


def tangent_of_products(operands: Sequence[Any], tangents: Sequence[Any], **options: Any) -> Any:
    """Returns the tangents of the products, as if the rows were not quantized.

    Where only bfloat16 rows have a tangent, it takes a primitive of its own, so that a GPU can
    decode the weights to that type with its kernel.
    """
    x, *others = operands
    if not (x.dtype == options["dtype"] == jnp.bfloat16 and all(t is None for t in tangents[1:])):
        return tangent_of(_in_float)(operands, tangents, **options)
    batch, sizes = batch_of(operands), ((x.shape[-1], count) for count in options["columns"])
    results = (
        _linear(tangents[0], *own[:-1], coding=options["coding"], sizes=size, is_transposed=False)
        for own, size in zip(each_product(others), sizes, strict=True)
    )
    return [jnp.broadcast_to(y, (*batch, *y.shape[len(batch) :])) for y in results]


def _in_float(
    x: jax.Array, *operands: jax.Array, coding: Coding, columns: tuple[int, ...], dtype: np.dtype
) -> list[jax.Array]:
    """Computes the products in float32 without quantizing the rows."""
    batch, rows = batch_of([x, *operands]), x.squeeze((-4, -3, -2)).astype(np.float32)

    def product(count: int, *leaves: Any) -> jax.Array:
        weights = to_reals(*leaves, coding=coding)[..., : x.shape[-1], :count]
        return jnp.einsum("...k,...kn->...n", rows, weights)

    return [
        as_result(with_chosen(functools.partial(product, count), own).astype(dtype), batch)
        for own, count in zip(each_product(operands), columns, strict=True)
    ]


def _define_linear(
    *operands: jax.Array, coding: Coding, sizes: tuple[int, int], is_transposed: bool
) -> jax.Array:
    """Multiplies rows by decoded matrices of these sizes, or by their transposes."""
    x, *weights = jax.lax.optimization_barrier(operands)  # Nothing is decoded before it is needed.
    rows, no_bias = x.squeeze((-4, -3, -2)).astype(np.float32), jnp.zeros((1,) * x.ndim, np.float32)

    def product(*leaves: Any) -> jax.Array:
        matrices = to_reals(*leaves, coding=coding)[..., : sizes[0], : sizes[1]]
        return jnp.einsum(
            "...n,...kn->...k" if is_transposed else "...k,...kn->...n", rows, matrices
        )

    return as_result(with_chosen(product, [*weights, no_bias]).astype(x.dtype), batch_of(operands))


def _sketch(*operands: Any, sizes: tuple[int, int], is_transposed: bool, **_: Any) -> Any:
    return (*batch_of(operands), 1, 1, 1, sizes[not is_transposed]), operands[0].dtype


def _transpose(cotangent: jax.Array, operands: Any, *, is_transposed: bool, **options: Any) -> Any:
    return [_linear(cotangent, *operands[1:], is_transposed=not is_transposed, **options)]


def _tangent(operands: Any, tangents: Any, **options: Any) -> Any:
    if all(tangent is None for tangent in tangents[1:]):
        return _linear(tangents[0], *operands[1:], **options)
    return tangent_of(_define_linear)(operands, tangents, **options)


_linear = Operation(
    "decoded_product",
    _define_linear,
    sketch=_sketch,
    has_kernel=no_kernel,
    roles="####->####",
    cuda_kernel=AFTER_DECODING,
)
_linear.define_jvp(_tangent)
_linear.define_transpose(_transpose)
