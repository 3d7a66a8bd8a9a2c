"""Products of float rows and packed weights on a GPU, where both are taken as bfloat16.

A kernel multiplies few rows, and expands the weights in its registers. For many rows, another one
decodes the matrix, and XLA multiplies.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._runtime.cuda import call_kernel, count_multiprocessors
from jaxquant._runtime.primitive import CudaKernel
from jaxquant._types.qparams import Shape
from jaxquant.ops._products.block_operands import as_result, batch_of, each_product, with_chosen
from jaxquant.ops._products.cuda import MAX_SIZE
from jaxquant.ops.formats.code_lines import OCTET, PANEL_COLUMNS, Coding, depth_of

_MAX_BATCHES, _MAX_CHOICES, _MAX_DEPTH = 65535, 64, 2**18
_MAX_KERNEL_ROWS = 256  # With more, decoding a matrix takes less time than XLA's product saves.
_STRIP, _STEP = 32, 128  # A warp takes so many columns, and so many depths at a time.


class Launch(NamedTuple):
    """How the work is cut. Each part of the depth has thread blocks and a result of its own."""

    warps_across: int
    slices: int  # of a part, within a thread block
    parts: int


def choose_launch(batches: int, rows: int, depth: int, columns: Sequence[int]) -> Launch:
    """Fills every multiprocessor with warps. The more rows, the more columns share each."""
    multiprocessors, steps = count_multiprocessors(), -(-depth // _STEP)
    across, warps = (1, 16) if rows <= 2 else (4, 16) if rows <= 16 else (8, 8)
    tiles = batches * -(-rows // 64) * sum(-(-count // (across * _STRIP)) for count in columns)
    ways = max(1, min(steps, multiprocessors * warps // (tiles * across)))
    slices = min(1 << ways.bit_length() - 1, warps // across)
    if across == 1:
        return Launch(across, min(max(slices, 4), 8, steps), 1)
    return Launch(across, slices, ways // slices)


def _split_batch(x: Any, operands: Sequence[Any]) -> tuple[Shape, list[int], list[int]]:
    """Returns the batch shape, the batch axes along which a matrix varies, and the other ones."""
    of_matrices = [operand for own in each_product(operands) for operand in own[:-1]]
    batch = batch_of([x, *of_matrices])
    varying = [i for i in range(len(batch)) if any(m.shape[i] != 1 for m in of_matrices)]
    return batch, varying, [i for i in range(len(batch)) if i not in varying]


def _serves(x: Any, *operands: Any, coding: Coding, columns: tuple[int, ...], **_: Any) -> bool:
    depth = depth_of(operands[0], coding.bits)
    size = math.prod(batch_of([x, *operands])) * max(depth, *columns)
    return 0 < size <= MAX_SIZE * PANEL_COLUMNS and depth < _MAX_DEPTH


def _multiply(
    x: jax.Array, *operands: jax.Array, coding: Coding, columns: tuple[int, ...], dtype: np.dtype
) -> list[jax.Array]:
    batch, varying, shared = _split_batch(x, operands)
    batches, count = (math.prod(batch[i] for i in axes) for axes in (varying, shared))
    products, rows = list(zip(each_product(operands), columns, strict=True)), x.astype(jnp.bfloat16)
    has_bias = any(own[-1].size > 1 or n == 1 for own, n in products)
    of_totals = dtype if dtype == jnp.bfloat16 and not has_bias else np.dtype(np.float32)
    # Where many rows choose among few matrices, the kernel would read a whole one for each choice.
    matrices = max(math.prod(own[0].shape[:-3]) for own, _ in products)
    if count > _MAX_KERNEL_ROWS or batches > min(_MAX_BATCHES, _MAX_CHOICES * matrices):
        totals = [
            _after_decoding(rows, own[:-1], of_totals, coding=coding, sizes=(x.shape[-1], n))
            for own, n in products
        ]
    else:
        totals = _in_registers(rows, operands, coding, columns, of_totals)
    biased = (y.astype(np.float32) + own[-1] for y, (own, _) in zip(totals, products, strict=True))
    return [
        as_result(y.squeeze((-4, -3, -2)), batch_of([x, *operands])).astype(dtype) for y in biased
    ]


def _after_decoding(
    x: jax.Array,
    operands: Sequence[jax.Array],
    dtype: Any,
    *,
    coding: Coding,
    sizes: tuple[int, int],
    is_transposed: bool = False,
) -> jax.Array:
    """Multiplies rows by the chosen matrices, which have these sizes, or by their transposes."""
    rows, no_bias = x.squeeze((-4, -3, -2)), jnp.zeros((1,) * x.ndim, dtype)
    subscripts = "...n,...nk->...k" if is_transposed else "...k,...nk->...n"

    def product(*leaves: Any) -> jax.Array:
        weights = _decode(jax.tree.leaves(leaves), rows, coding)[..., : sizes[1], : sizes[0]]
        return jnp.einsum(subscripts, rows, weights, preferred_element_type=dtype)

    return as_result(with_chosen(product, [*operands, no_bias]), batch_of([x, *operands]))


def _as_one_stack(values: Any, scale: Any, zero_point: Any, choice: Any) -> tuple[list[Any], Any]:
    """Merges the batch axes of the matrices into their stack, and offsets `choice` to match."""
    leaves = [values, scale, zero_point] if zero_point.shape[-1] > 1 else [values, scale]
    lead, count = batch_of(leaves), values.shape[-4]
    if math.prod(lead) > 1:
        firsts = np.arange(math.prod(lead), dtype=np.int32).reshape(*lead, 1, 1, 1, 1) * count
        choice = firsts + choice.clip(0, count - 1)
    stacks = [
        jnp.broadcast_to(a, lead + a.shape[-4:]).reshape(1, 1, 1, -1, *a.shape[-3:]) for a in leaves
    ]
    return [*stacks, np.zeros((1,) * 7, np.int8)][:3], choice


def _in_registers(
    x: jax.Array,
    operands: Sequence[jax.Array],
    coding: Coding,
    columns: tuple[int, ...],
    dtype: np.dtype,
) -> list[jax.Array]:
    """Runs the kernel, with batch axes flattened to (parts, matrices, rows of each)."""
    batch, varying, shared = _split_batch(x, operands)
    order = [*varying, *shared, *range(len(batch), x.ndim)]
    batches, count = (math.prod(batch[i] for i in axes) for axes in (varying, shared))

    def flat(array: Any, whole: list[int], shape: Shape) -> jax.Array:
        sizes = [batch[i] if i in whole else size for i, size in enumerate(array.shape)]
        return jnp.broadcast_to(array, sizes).transpose(order).reshape(shape)

    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % OCTET)])
    own_rows = varying if any(x.shape[i] != 1 for i in varying) else []
    given, no_bias = (
        [flat(x, own_rows + shared, (1, -1, count, 1, 1, 1, x.shape[-1]))],
        jnp.zeros((1,) * 7, np.float32),
    )
    for own in each_product(operands):
        stacks, choice = _as_one_stack(*own[:-1])
        given += [*stacks, flat(choice, varying, (1, -1, *(1,) * 5)), no_bias]
    *block, parts = choose_launch(batches, count, x.shape[-1], columns)
    wanted = [
        ((parts, batches, count, 1, 1, 1, n), dtype if parts == 1 else np.float32) for n in columns
    ]
    results = call_kernel(
        "weight_product", wanted, *given, bits=coding.bits, numbers=(*block, *coding.as_numbers())
    )
    # Unlike a reduction, these sums have a fixed order, and XLA fuses them with what follows.
    totals = (functools.reduce(jnp.add, result) for result in results)
    shape = (*(batch[i] for i in varying + shared), 1, 1, 1, -1)
    return [total.reshape(shape).transpose(np.argsort(order).tolist()) for total in totals]


def _decode(leaves: Sequence[jax.Array], rows: jax.Array, coding: Coding) -> jax.Array:
    """Decodes panels to (..., columns, depth), with their padding, once the rows exist."""
    lead, values = jnp.broadcast_shapes(*(leaf.shape[:-3] for leaf in leaves)), leaves[0]
    panels = [
        jnp.broadcast_to(a, lead + a.shape[-3:]).reshape(1, -1, *a.shape[-2:]) for a in leaves
    ]
    shape = (*lead, values.shape[-3] * PANEL_COLUMNS, depth_of(values, coding.bits))
    given = [*panels, np.zeros((1,) * 4, np.int8)][:3]
    options = {"bits": coding.bits, "numbers": coding.as_numbers()}
    # One element orders the call. With all the rows, XLA would keep a second copy for a gradient.
    given.append(rows[(slice(1),) * rows.ndim])
    return call_kernel("decode_weights", [(shape, jnp.bfloat16)], *given, **options)[0]


def _serves_linear(*operands: Any, coding: Coding, sizes: tuple[int, int], **_: Any) -> bool:
    return _serves(*operands, operands[-1], coding=coding, columns=sizes)


def _linear(x: jax.Array, *operands: jax.Array, **options: Any) -> jax.Array:
    return _after_decoding(x, operands, x.dtype, **options)


BLOCKS, AFTER_DECODING = CudaKernel(_serves, _multiply), CudaKernel(_serves_linear, _linear)
