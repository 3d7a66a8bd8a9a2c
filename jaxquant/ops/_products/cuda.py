"""Brings the operands of products, and of their residual sums, to the CUDA kernels' layouts."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import narrow, widen
from jaxquant._runtime.primitive import CudaKernel, as_attributes
from jaxquant._runtime.sharding import vary_alike
from jaxquant._types.qparams import Shape
from jaxquant._types.rounding import FLOAT_MODES
from jaxquant.ops._products.float_rows import as_blocks, split_outliers
from jaxquant.ops._shared.windows import Windows
from jaxquant.ops.formats.block_panels import BLOCK_MULTIPLE, OCTET, PANEL_COLUMNS, block_shape
from jaxquant.ops.formats.quad_panels import has_panels, to_panels

# The kernels count in 32 bits.
_MAX_SIZE, _MAX_BATCHES, _MAX_BLOCKS_DEPTH = 2**30 - 1, 65535, 2**21
# From this size in every dimension, XLA's matrix product is faster even with its further passes.
_HUGE = 4096


def _call(target: str, results: list[tuple[Shape, Any]], *operands: Any, **options: Any) -> Any:
    given = vary_alike([jnp.asarray(operand) for operand in operands])
    like = jax.typeof(given[0]).manual_axis_type
    described = [jax.ShapeDtypeStruct(*result, manual_axis_type=like) for result in results]
    return jax.ffi.ffi_call(f"jaxquant_{target}_v1", described)(*given, **as_attributes(options))


def _places(x: Any, options: dict[str, Any]) -> Shape:
    return Windows(*(options[name] for name in Windows._fields)).places(x.shape, 2)


def _serves_layer(
    x: Any,
    x_scale: Any,
    x_zero_point: Any,
    w: Any,
    *by_column: Any,
    is_forced: bool,
    **options: Any,
) -> bool:
    """Accepts one set of weights, in one group or depthwise, with at most per-column parameters."""
    rows, columns = math.prod(_places(x, options)), options["columns"]
    gives_codes = options["dtype"].kind in "iu" and options["dtype"] != np.int32
    is_depthwise = not options["packed"] and not has_panels(w.shape, options["groups"])
    is_huge = options["window"] == (1, 1) and min(rows, x.shape[-1], columns) >= _HUGE
    return (
        (options["groups"] == 1 or is_depthwise)
        and (is_forced or not is_huge)
        and all(0 < n <= _MAX_SIZE for n in (x.size, w.size, rows, rows * columns))
        and math.prod(w.shape[:-4]) == 1
        and all(p.size == p.shape[-1] for p in by_column)
        and all(p.size == 1 or p.shape[:-3] == x.shape[:-3] for p in (x_scale, x_zero_point))
        and (x_scale.size == 1 or not gives_codes)
    )


def _layer(*operands: jax.Array, columns: int, packed: bool, **options: Any) -> jax.Array:
    x, *others = operands
    x_scale, x_zero_point = (p.reshape(-1, 1, 1, 1) for p in others[:2])
    w, w_scale, w_zero_point, *finish = (p.reshape(p.shape[-4:]) for p in others[2:])
    if not packed and options["groups"] == 1:
        w_zero_point = w_zero_point - (128 if w.dtype == np.uint8 else 0)
        w, packed = to_panels(w, 1), True
    images = x.reshape(-1, *x.shape[-3:])
    (result,) = _call(
        "product",
        [((*_places(images, options), columns), options["dtype"])],
        *(images, x_scale, x_zero_point, w, w_scale, w_zero_point, *finish),
        packed=packed,
        **options,
    )
    return result.reshape(*x.shape[:-3], *result.shape[1:])


def _split_batch(x: Any, operands: Sequence[Any]) -> tuple[Shape, list[int], list[int]]:
    """Returns the batch shape, the batch axes along which a matrix varies, and the other ones."""
    batch = jnp.broadcast_shapes(*(operand.shape[:-4] for operand in (x, *operands)))
    of_matrices = [operand for index, operand in enumerate(operands) if index % 5 != 4]
    varying = [i for i in range(len(batch)) if any(m.shape[i] != 1 for m in of_matrices)]
    return batch, varying, [i for i in range(len(batch)) if i not in varying]


def _padded_depth(values: Any, bits: int) -> int:
    depth = values.shape[-2] * 4 // bits * OCTET
    return depth + -depth % BLOCK_MULTIPLE


def _serves_blocks(x: Any, *operands: Any, is_forced: bool, bits: int, **options: Any) -> bool:
    batch, varying, _ = _split_batch(x, operands)
    rows, depth = 2 * math.prod(batch), _padded_depth(operands[0], bits)
    return (
        0 < rows * max(depth, *options["columns"]) // PANEL_COLUMNS * 2 <= _MAX_SIZE
        and math.prod(batch[i] for i in varying) <= _MAX_BATCHES
        and depth < _MAX_BLOCKS_DEPTH
    )


def _as_one_stack(values: Any, scale: Any, zero_point: Any, choice: Any) -> tuple[list[Any], Any]:
    """Merges the batch axes of the matrices into their stack, and offsets `choice` to match."""
    leaves = [values, scale, zero_point] if zero_point.shape[-1] > 1 else [values, scale]
    lead, count = jnp.broadcast_shapes(*(leaf.shape[:-4] for leaf in leaves)), values.shape[-4]
    if math.prod(lead) > 1:
        firsts = np.arange(math.prod(lead), dtype=np.int32).reshape(*lead, 1, 1, 1, 1) * count
        choice = firsts + choice.clip(0, count - 1)
    stacks = [
        jnp.broadcast_to(a, lead + a.shape[-4:]).reshape(1, 1, -1, *a.shape[-3:]) for a in leaves
    ]
    return [*stacks, np.zeros((1,) * 6, np.int8)][:3], choice


def _blocks(
    x: jax.Array, *operands: jax.Array, bits: int, columns: tuple[int, ...], dtype: np.dtype
) -> list[jax.Array]:
    """Gives the kernel each row's outliers as a further row, and adds the two results."""
    with jax.enable_x64(True):
        parts = split_outliers(as_blocks(widen(x), *block_shape(operands[0], operands[1], bits)))
    rows = jnp.stack(parts).reshape(2, *x.shape[:-1], -1)
    totals = _multiply_rows(rows, [operand[None] for operand in operands], bits, columns)
    return [
        narrow(rest + outliers + bias, dtype)
        for (rest, outliers), bias in zip(totals, operands[4::5], strict=True)
    ]


def _multiply_rows(
    x: jax.Array, operands: list[jax.Array], bits: int, columns: tuple[int, ...]
) -> list[jax.Array]:
    """Runs the block product's kernel, with batch axes flattened to (matrices, rows of each)."""
    batch, varying, shared = _split_batch(x, operands)
    order = [*varying, *shared, *range(len(batch), x.ndim)]
    batches, count = (math.prod(batch[i] for i in axes) for axes in (varying, shared))

    def flat(array: Any, whole: list[int], shape: Shape) -> jax.Array:
        sizes = [batch[i] if i in whole else size for i, size in enumerate(array.shape)]
        return jnp.broadcast_to(array, sizes).transpose(order).reshape(shape)

    own_rows = varying if any(x.shape[i] != 1 for i in varying) else []
    rows = flat(x, own_rows + shared, (-1, count, 1, 1, 1, x.shape[-1]))
    given, no_bias = [rows], jnp.zeros((1,) * 6, np.float32)
    for first in range(0, len(operands), 5):
        stacks, choice = _as_one_stack(*operands[first : first + 4])
        given += [*stacks, flat(choice, varying, (-1, *(1,) * 5)), no_bias]
    wanted = [((batches, count, 1, 1, 1, n), np.float32) for n in columns]
    workspace = [
        ((len(rows), count, _padded_depth(operands[0], bits)), np.int8),
        ((len(rows), operands[1].shape[-2], count + count % 2, 2), np.int32),
    ]
    results = _call("batched_block_product", wanted + workspace, *given, bits=bits)[:-2]
    shape = (*(batch[i] for i in varying + shared), 1, 1, 1, -1)
    return [result.reshape(shape).transpose(np.argsort(order).tolist()) for result in results]


def _serves_addition(*operands: Any, operation: str, rounding: str, **options: Any) -> bool:
    a, b = operands[0], operands[3]
    return (
        operation == "add"
        and rounding not in FLOAT_MODES
        and (a.shape, a.dtype) == (b.shape, b.dtype)
        and a.dtype.itemsize == options["qtype"].dtype.itemsize == 1
        and a.size > 0
        and all(parameter.size == 1 for parameter in (*operands[1:3], *operands[4:]))
    )


def _addition(*operands: jax.Array, are_uniform: bool, **options: Any) -> jax.Array:
    return _call("binary", [(operands[0].shape, options["qtype"].dtype)], *operands, **options)[0]


ADDITION = CudaKernel(_serves_addition, _addition)
LAYER = CudaKernel(_serves_layer, _layer)
BLOCKS = CudaKernel(_serves_blocks, _blocks)
