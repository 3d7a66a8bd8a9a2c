"""The primitive of matrix products and convolutions.

Its operands have one rank. The last four axes are NHWC for the input and the result, and HWIO or
panels for the weights. A matrix product is a convolution over images of one pixel.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._primitives.arithmetic import (
    INT32_MAX,
    divide,
    multiply,
    narrow,
    opaque,
    round_float,
    saturating_add,
    scale_ratio,
    to_codes,
)
from jaxquant._primitives.multiplier import rescale_by_ratio
from jaxquant._runtime.primitive import Operation
from jaxquant._types.qparams import nearest_zero_point
from jaxquant._types.qtype import QType
from jaxquant._types.rounding import FLOAT64, FLOAT_MODES
from jaxquant.ops._products.cuda import LAYER
from jaxquant.ops._shared.clamp import clamp_codes
from jaxquant.ops._shared.windows import Windows, patches
from jaxquant.ops.formats.quad_panels import from_panels, has_panels, panel_sums, to_signed


def _definition(
    x: jax.Array,
    x_scale: jax.Array,
    x_zero_point: jax.Array,
    w: jax.Array,
    w_scale: jax.Array,
    w_zero_point: jax.Array,
    bias: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    *,
    groups: int,
    packed: bool,
    columns: int,
    **finish: Any,
) -> jax.Array:
    windows = Windows(*map(finish.pop, Windows._fields))
    x, x_zero_point = _signed(x, x_zero_point)
    w, w_zero_point = _signed(w, w_zero_point)
    taps = patches(x, x_zero_point, windows)
    if packed or has_panels(w.shape, groups):
        by_column = weights_by_column(w, taps, groups, packed, columns)
        column_sums = panel_sums(w, columns) if packed else by_column.sum((-2, -1), dtype=np.int32)
        sums = _grouped_sums(taps, x_zero_point, by_column, w_zero_point, column_sums)
    else:
        sums = _depthwise_sums(taps, x_zero_point, w, w_zero_point)
    parameters = x_scale, w_scale, scale, zero_point
    return finish_sums(saturating_add(sums, bias), *parameters, rescale_product, **finish)


def weights_by_column(w: Any, taps: jax.Array, groups: int, packed: bool, columns: int) -> Any:
    """Returns panels or HWIO weights as (..., groups, columns, taps, channels)."""
    depths = math.prod(taps.shape[-3:-1]), taps.shape[-1] // groups
    if packed:
        by_column = from_panels(w, math.prod(depths), columns)
        return by_column.reshape(*by_column.shape[:-1], *depths)
    by_depth = w.reshape(*w.shape[:-4], *depths, groups, w.shape[-1] // groups)
    return jnp.moveaxis(by_depth, (-4, -3), (-2, -1))


def finish_sums(
    sums: jax.Array,
    x_scale: jax.Array,
    w_scale: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    rescale: Callable[..., jax.Array],
    *,
    dtype: np.dtype,
    qtype: QType,
    rounding: str,
    low: float,
    high: float,
) -> jax.Array:
    """Converts sums that include their bias to int32, floats or codes, and applies the clamp."""
    if dtype == np.int32:
        result = sums.clip(0 if low == 0 else -INT32_MAX - 1, INT32_MAX).astype(np.int32)
    elif jnp.issubdtype(dtype, jnp.floating):
        reals = multiply(sums.astype(np.float32), multiply(x_scale, w_scale))
        reals = jnp.where(low > reals, low, reals)
        result = narrow(jnp.where(high < reals, high, reals), dtype)
    else:
        steps = rescale(sums, x_scale, w_scale, scale, rounding)
        codes = to_codes(steps, nearest_zero_point(zero_point, qtype), qtype)
        result = clamp_codes(codes, scale, zero_point, (low, high), qtype, rounding)
    # Under vmap, an operand that this kind of result ignores may be the only one that is mapped.
    shapes = (p.shape for p in (result, x_scale, w_scale, scale, zero_point))
    return jnp.broadcast_to(result, jnp.broadcast_shapes(*shapes))


def ratio_in_float64(a_scale: jax.Array, b_scale: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns `a_scale * b_scale / scale`, capped at 2**20, where every sum but 0 saturates."""
    ratio = scale_ratio(a_scale.astype(np.float64) * b_scale.astype(np.float64), scale)
    return jnp.where(ratio > 0, jnp.minimum(ratio, 2.0**20), 0)


def rescale_product(
    sums: jax.Array, a_scale: jax.Array, b_scale: jax.Array, scale: jax.Array, rounding: str
) -> jax.Array:
    """Returns `sums * a_scale * b_scale / scale`, rounded to whole numbers."""
    if rounding in FLOAT_MODES:
        ratio = divide(multiply(a_scale, b_scale), scale)
        finite = jnp.where(ratio < 2.0**30, ratio, 2.0**30)  # zero times infinity would be NaN
        return round_float(multiply(sums.astype(np.float32), finite), rounding)
    if rounding == FLOAT64:
        reals = jnp.maximum(sums, -INT32_MAX).astype(np.float64)
        return round_float(opaque(reals * ratio_in_float64(a_scale, b_scale, scale)), "half_away")
    return rescale_by_ratio(sums, (a_scale, b_scale), scale, rounding)


def _signed(codes: jax.Array, zero_point: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns 8-bit codes as int8, and their zero point shifted to match."""
    lowest = jnp.iinfo(codes.dtype).min
    return to_signed(codes), jnp.clip(zero_point, lowest, lowest + 255) - (lowest + 128)


def _grouped_sums(
    taps: jax.Array,
    x_zero_point: jax.Array,
    w: jax.Array,
    w_zero_point: jax.Array,
    column_sums: jax.Array,
) -> jax.Array:
    """Computes an int8 product, which accelerators have units for, plus the zero points' terms.

    The terms may wrap, since their sum fits. The weights are (..., groups, columns, taps,
    channels): taps and channels stay apart, so that the channels can be sharded.
    """
    *places, height, width, channels = taps.shape
    *stack, groups, group_columns = w.shape[:-2]
    depth = math.prod(w.shape[-2:])
    rows = taps.reshape(*places, height * width, groups, channels // groups)
    raw = jax.lax.platform_dependent(rows, w, cuda=_products_on_cuda, default=_products)
    raw = raw.reshape(*raw.shape[:-2], groups * group_columns)
    column_sums = column_sums.reshape(*stack, 1, 1, 1, groups * group_columns)
    row_sums = rows.sum((-3, -1), dtype=np.int32)
    if groups > 1:
        row_sums = jnp.repeat(row_sums, group_columns, -1)
    return raw - x_zero_point * column_sums - w_zero_point * (row_sums - depth * x_zero_point)


def _products(rows: jax.Array, w: jax.Array, *, dtype: Any = np.int32) -> jax.Array:
    return jnp.einsum("...nhwtgc,...gotc->...nhwgo", rows, w, preferred_element_type=dtype)


def _products_on_cuda(rows: jax.Array, w: jax.Array) -> jax.Array:
    """Multiplies on a GPU, where XLA's int8 product doubles the sum at some small or ragged depths.

    Bfloat16 holds every code, and float32 every sum of 1024 products.
    """
    if math.prod(w.shape[-2:]) <= 1024:
        rows, w = (operand.astype(jnp.bfloat16) for operand in (rows, w))
        return _products(rows, w, dtype=np.float32).astype(np.int32)
    ends = [(0, -w.shape[-1] % 16)]
    rows, w = (jnp.pad(operand, [(0, 0)] * (operand.ndim - 1) + ends) for operand in (rows, w))
    return _products(rows, w)


def _depthwise_sums(
    taps: jax.Array, x_zero_point: jax.Array, w: jax.Array, w_zero_point: jax.Array
) -> jax.Array:
    centred = taps.astype(np.int32) - x_zero_point[..., None, None]
    if w.shape[-1] != taps.shape[-1]:
        centred = jnp.repeat(centred, w.shape[-1] // taps.shape[-1], -1)
    factors = (w.astype(np.int32) - w_zero_point).squeeze(-2)
    return (centred * jnp.expand_dims(factors, (-6, -5, -4))).sum((-3, -2), dtype=np.int32)


def sketch(*operands: Any, packed: bool, columns: int, dtype: Any, **options: Any) -> Any:
    """Returns the shape and dtype of a product's result, without tracing its definition."""
    x, w, parameters = operands[0], operands[3], operands[1:3] + operands[4:]
    places = Windows(*(options[name] for name in Windows._fields)).places(x.shape, 2)
    of_weights = (*w.shape[:-4], 1, 1, 1, columns if packed else w.shape[-1])
    shape = jnp.broadcast_shapes((*places, 1), of_weights, *(p.shape for p in parameters))
    return shape, dtype


def roles(*, groups: int, packed: bool, **options: Any) -> str:
    """Returns the marks that tell `Operation` which axes a product needs whole."""
    columns = "#" if packed or groups > 1 else "."
    return f".###,....,....,###{columns},....->.##{columns}"


product = Operation(
    "product", _definition, sketch=sketch, roles=roles, cuda_kernel=LAYER, implied=("columns",)
)
product.refuse_gradients("ops")
