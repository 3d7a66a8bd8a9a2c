"""The matrix product."""

from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxquant._primitives.checks import staged
from jaxquant._types.arguments import ArrayLike, as_choice, as_float_dtype, as_floats
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape
from jaxquant._types.rounding import PRODUCT_MODES
from jaxquant.ops._products.float_matmul import as_float_bias, as_matrix, float_matmul
from jaxquant.ops._products.layer import (
    Finish,
    ResultType,
    as_bias,
    as_finish,
    check_depth,
    check_room,
    check_rows,
    run_layer,
)
from jaxquant.ops._shared.clamp import Activation, as_bounds
from jaxquant.ops._shared.operands import operands_of, require_shared
from jaxquant.ops._shared.windows import POINTWISE
from jaxquant.ops.formats.pack import as_weights
from jaxquant.ops.formats.packed import PackedWeights, Weights, stack_of


def matmul(
    a: QArray | ArrayLike,
    b: Weights,
    *,
    to: ResultType,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    rounding: str = "double",
) -> Any:
    """Multiplies exactly in integers, with bias, rescaling and activation, shaped as `jnp.matmul`.

    Args:
        a: Codes of at most 8 bits or of QSYMM16, (..., M, K) or (K,). Parameters may vary along any
            axis but K. Or floats, which are quantized on the way in; `b` is then packed, and `to`
            and `bias` are float. The result is differentiable, straight through that rounding.
        b: Codes, (..., K, N) or (K,), or a matrix from `pack`. They may have 16 bits if `a` has.
        to: The QParams of the result; or a float dtype; or int32 for the sums themselves.
        bias: Int32 of shape (N,), as `quantize_bias` gives it. For a 16-bit `a`, also int64.
        activation: "relu", "relu6", or real bounds (low, high) of which either may be None.
        rounding: Any fixed-point or float mode, or "float64".

    Example:
        >>> a, b = QArray([130, 128], QParams(0.5, 128, "uint8")), QArray([[3], [9]], QParams(1, 1))
        >>> ops.matmul(a, b, to=jnp.int32), ops.matmul(a, b, to=jnp.float32)
        (Array([4], dtype=int32), Array([2.], dtype=float32))
    """
    if isinstance(b, PackedWeights) and not isinstance(a, QArray):
        return _matmul_of_floats(a, b, to, bias, activation, rounding)
    a = cast(QArray, a)  # The next line checks that.
    check_rows("a", a)
    if isinstance(b, QArray) and a.qtype.bits > 8:
        check_rows("b", b)
    else:
        b = as_weights("b", b)
    shape = _result_shape(a.shape, _shape_of(b))
    require_shared("a", a, [-1], "per tensor or per row, not along the contracted axis")
    if isinstance(b, QArray):
        granularity = "per tensor or per column, not along the contracted axis"
        require_shared("b", b, [max(b.ndim - 2, 0)], granularity)
    check_depth(a.shape[-1], a.qtype, b.qtype)
    params, finish = as_finish(to, activation, rounding)
    check_room(bias := as_bias(bias, shape, a), a, b, 1)
    return _matmul(a, b, bias, params, finish=finish)


def _matmul_of_floats(
    a: Any, b: Any, to: Any, bias: Any, activation: Any, rounding: Any
) -> jax.Array:
    rows, dtype = as_floats("a", a), as_float_dtype("for float rows, to", to)
    as_choice("rounding", rounding, PRODUCT_MODES)
    b = as_matrix("b", b)
    bias = as_float_bias(bias, _result_shape(rows.shape, _shape_of(b)))
    return float_matmul(rows, b, bias, dtype=dtype, bounds=as_bounds(activation))


def _shape_of(b: Weights) -> Shape:
    if isinstance(b, QArray):
        return b.shape
    if len(b.shape) != 2 or b.groups != 1:
        raise ValueError(f"b must be packed from a matrix, with groups=1, got {b}")
    return (*stack_of(b), *b.shape)


def _result_shape(a: Shape, b: Shape) -> Shape:
    got = f"got shapes {a} and {b}"
    if not a or not b or a[-1] != b[max(len(b) - 2, 0)]:
        raise ValueError(f"a and b must have shapes (..., M, K) and (..., K, N), or (K,), {got}")
    try:
        batch = jnp.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a and b must broadcast, {got}") from None
    return (*batch, *a[-2:-1], *b[1:][-1:])


@staged("finish")
def _matmul(a: QArray, b: Weights, bias: Any, to: QParams | None, *, finish: Finish) -> Any:
    row_axis = (-4,) if a.ndim == 1 else ()
    column_axis = (-1,) if not isinstance(b, PackedWeights) and b.ndim == 1 else ()
    return run_layer(
        [jnp.expand_dims(operand, (-3, -2)) for operand in operands_of(a)],
        b,
        bias,
        to,
        shape=_result_shape(a.shape, _shape_of(b)),
        missing_axes=(*row_axis, -3, -2, *column_axis),
        as_hwio=lambda operand: jnp.expand_dims(operand, (-4, -3, *column_axis)),
        windows=POINTWISE,
        groups=1,
        finish=finish,
    )
