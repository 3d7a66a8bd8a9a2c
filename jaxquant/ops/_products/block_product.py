"""The product of float rows and packed weights, which quantizes the rows on their way in."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._calibration.extent import define_span
from jaxquant._primitives.arithmetic import multiply, narrow, widen
from jaxquant._primitives.quantize import define_quantize
from jaxquant._runtime.primitive import Operation
from jaxquant._runtime.sharding import vary_alike
from jaxquant._types.qparams import Shape
from jaxquant._types.qtype import QType
from jaxquant.ops._products.cuda import BLOCKS
from jaxquant.ops._shared.operands import to_rank
from jaxquant.ops.formats.block_panels import (
    Matrices,
    centred_blocks,
    from_parameter_panels,
    split_parameters,
    to_reals,
)

ROW_TYPE = QType(8, symmetric=True, narrow=True)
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


def _chosen(operands: Sequence[jax.Array]) -> Iterator[tuple[Any, ...]]:
    """Yields, for each product, the values, scales and zero points of its matrix, and its bias."""

    def choose(leaf: jax.Array, choice: jax.Array) -> jax.Array:
        if leaf.shape[-4] > 1:
            leaf = jnp.take_along_axis(leaf, choice.clip(0, leaf.shape[-4] - 1), -4, mode="clip")
        return leaf.squeeze(-4)

    for first in range(0, len(operands), 5):
        values, scale, zero_point, choice, bias = operands[first : first + 5]
        yield (
            choose(values, choice),
            choose(scale, choice),
            choose(zero_point, choice) if zero_point.shape[-1] > 1 else None,
            bias.squeeze((-4, -3, -2)),
        )


def _as_result(total: jax.Array, batch: Shape) -> jax.Array:
    return jnp.expand_dims(jnp.broadcast_to(total, (*batch, total.shape[-1])), (-4, -3, -2))


def _quantize_rows(x: jax.Array, blocks: int, size: int) -> tuple[jax.Array, jax.Array]:
    """Returns the codes and scale of each block of each row. Non-finite blocks get a NaN scale."""
    *lead, depth = x.shape
    padded = jnp.pad(x, [(0, 0)] * len(lead) + [(0, blocks * size - depth)])
    x = padded.reshape(*lead, blocks, size)
    reach = jnp.abs(x).max(-1, keepdims=True)
    scale, zero_point = define_span(reach, reach, qtype=ROW_TYPE)
    codes = define_quantize(x, scale, zero_point, qtype=ROW_TYPE, rounding="half_even")
    return codes, jnp.where(jnp.isfinite(x).all(-1, keepdims=True), scale, np.nan)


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
    batch, rows, results = _batch_of([x, *operands]), None, []
    for (values, scale, zero_point, bias), count in zip(_chosen(operands), columns, strict=True):
        scale, zero_point = split_parameters(scale, zero_point)
        weights = centred_blocks(values, zero_point, scale.shape[-2], bits)[..., :count]
        scale = from_parameter_panels(scale)[..., :count]
        rows = rows or _quantize_rows(widen(x.squeeze((-4, -3, -2))), *weights.shape[-3:-1])
        by_block = tuple(jnp.moveaxis(a, len(batch), 0) for a in (*rows, weights, scale))
        start, _ = vary_alike([jnp.zeros((*batch, count), np.float32), x])
        total, _ = jax.lax.scan(_add_block, start, by_block)
        results.append(_as_result(narrow(total + bias, dtype), batch))
    return results


def _in_float(
    x: jax.Array, *operands: jax.Array, bits: int, columns: tuple[int, ...], dtype: np.dtype
) -> list[jax.Array]:
    """Computes the products in float32, without quantizing the rows."""
    batch, results = _batch_of([x, *operands]), []
    rows = x.squeeze((-4, -3, -2)).astype(np.float32)
    for (*leaves, bias), count in zip(_chosen(operands), columns, strict=True):
        weights = to_reals(*leaves, bits=bits)[..., : x.shape[-1], :count]
        total = jnp.einsum("...k,...kn->...n", rows, weights) + bias
        results.append(_as_result(total.astype(dtype), batch))
    return results


def _tangent(operands: Sequence[jax.Array], tangents: Sequence[Any], **options: Any) -> Any:
    """Returns the straight-through tangents, which are those of `_in_float`."""
    perturbed = [index for index, tangent in enumerate(tangents) if tangent is not None]

    # Without the checkpoint, a gradient would keep every decoded matrix until its backward pass.
    @jax.checkpoint
    def straight_through(operands: list[jax.Array], tangents: list[jax.Array]) -> Any:
        def of_perturbed(*primals: jax.Array) -> list[jax.Array]:
            given = dict(enumerate(operands)) | dict(zip(perturbed, primals, strict=True))
            return _in_float(*given.values(), **options)

        return jax.jvp(of_perturbed, [operands[index] for index in perturbed], tangents)[1]

    return straight_through(list(operands), [tangents[index] for index in perturbed])


def _sketch(*operands: Any, bits: int, columns: tuple[int, ...], dtype: np.dtype) -> Any:
    return [((*_batch_of(operands), 1, 1, 1, count), dtype) for count in columns]


_operation = Operation(
    "block_product",
    _definition,
    sketch=_sketch,
    multiple_results=True,
    roles="####->####",
    cuda_kernel=BLOCKS,
    implied=("columns",),
)
_operation.define_jvp(_tangent)
