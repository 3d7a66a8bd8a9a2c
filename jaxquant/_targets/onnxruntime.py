"""The target for ONNX Runtime's default session on x86-64 from AVX2 on.

It fuses some operators of 8-bit codes with their DequantizeLinear and QuantizeLinear. All others
run on the dequantized floats, and their results are rounded to the nearest even code. The formulas
take the operands that `on_codes` gives, and a file holds their codes as uint8.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import ops
from jaxquant._graph.kind import on_any_target
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.kinds.products import dense, run_product
from jaxquant._graph.pair_sums import MAX_PAIR_SUM
from jaxquant._graph.passes import is_second_larger
from jaxquant._graph.speeds import XNNPACK_SPEEDS
from jaxquant._graph.target import TARGETS, Target
from jaxquant._primitives.arithmetic import centre, divide, multiply, narrow, opaque, to_codes
from jaxquant._primitives.dequantize import define_dequantize
from jaxquant._primitives.quantize import define_quantize, quantize
from jaxquant._primitives.requantize import requantize
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, nearest_zero_point
from jaxquant._types.qtype import QType
from jaxquant.ops._shared.clamp import as_bounds
from jaxquant.ops._shared.formulas import as_table, by_element, on_codes, on_rows
from jaxquant.ops._shared.sums import sum_codes, sum_in_order
from jaxquant.ops._shared.windows import as_windows, patches

_ROUNDING = "half_even"
_FUNCTIONS = "clip", "leaky_relu", "hard_swish", "gelu", "sigmoid", "tanh", "silu"


def _unsigned(codes: jax.Array, qtype: QType) -> jax.Array:
    return codes.astype(np.float32) + np.float32(128 * qtype.signed)


def _from_unsigned(reals: jax.Array, qtype: QType) -> jax.Array:
    return to_codes(jnp.round(reals), jnp.int32(-128 * qtype.signed), qtype)


def _multiply_add(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """Rounds `a * b + c` once. Here `a` has 8 bits, and so float64 has room for the exact sum."""
    return narrow(a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64))


def _define_add(*operands: jax.Array, qtype: QType, types: tuple[QType, QType]) -> jax.Array:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, scale, zero_point = operands
    a_ratio, b_ratio = divide(a_scale, scale), divide(b_scale, scale)
    of_b = multiply(_unsigned(b_zero_point, types[1]), b_ratio)
    offset = _unsigned(zero_point, qtype) - _multiply_add(
        _unsigned(a_zero_point, types[0]), a_ratio, of_b
    )
    partial = _multiply_add(_unsigned(b, types[1]), b_ratio, opaque(offset))
    return _from_unsigned(_multiply_add(_unsigned(a, types[0]), a_ratio, partial), qtype)


def _define_multiply(*operands: jax.Array, qtype: QType) -> jax.Array:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, scale, zero_point = operands
    products = (centre(a, a_zero_point) * centre(b, b_zero_point)).astype(np.float32)
    steps = multiply(products, divide(multiply(a_scale, b_scale), scale))
    return _from_unsigned(steps + _unsigned(zero_point, qtype), qtype)


def _define_function(*operands: jax.Array, qtype: QType, kind: str, options: Any) -> jax.Array:
    function: Any = KINDS[kind].in_float
    reals = narrow(function(define_dequantize(*operands[:3]).astype(np.float64), **dict(options)))
    return define_quantize(reals, *operands[3:], qtype=qtype, rounding=_ROUNDING)


def _define_softmax(*operands: jax.Array, qtype: QType, beta: float) -> jax.Array:
    """Takes the exponentials from a table, whose entries are as great as their sum allows."""
    codes, input_scale, _, scale, zero_point = operands
    step = multiply(input_scale, jnp.float32(beta)).astype(np.float64)
    shift = math.log(np.finfo(np.float32).max / np.float32(codes.shape[-1])) - 5
    distances: Any = np.arange(256.0).reshape((1,) * (step.ndim - 1) + (-1,))
    table = narrow(jnp.exp((shift / step - distances) * step))
    below = codes.max(-1, keepdims=True).astype(np.int32) - codes.astype(np.int32)
    entries = jnp.take_along_axis(table, below, -1, mode="promise_in_bounds")
    # A power of two changes no bit, and keeps the reciprocal of the total a normal number.
    entries = entries * np.float32(2.0**-32)
    levels = jnp.floor(divide(jnp.float32(1), scale))
    steps = divide(multiply(entries, levels), sum_in_order(entries)[..., None])
    return to_codes(jnp.round(steps), zero_point, qtype)


def _define_mean(*operands: jax.Array, qtype: QType, count: int) -> jax.Array:
    sums, input_scale, input_zero_point, scale, zero_point = operands
    centred = (sums - count * input_zero_point.astype(np.int32)).astype(np.float32)
    factor = divide(input_scale, multiply(scale, jnp.float32(count)))
    return to_codes(jnp.round(multiply(centred, factor)), zero_point, qtype)


def _define_average(*operands: jax.Array, qtype: QType) -> jax.Array:
    total, count, scale, zero_point = operands
    steps = opaque(divide(divide(total, count), scale))
    return _from_unsigned(steps + _unsigned(zero_point, qtype), qtype)


def _scalars(params: Any) -> tuple[jax.Array, jax.Array]:
    return params.scale.reshape(()), nearest_zero_point(params.zero_point, params.qtype).reshape(())


def _clamped(q: QArray, activation: Any) -> QArray:
    return q if activation is None else ops.clip(q, *as_bounds(activation), rounding=_ROUNDING)


def _add(a: QArray, b: QArray, *, to: QParams, activation: Any = None) -> QArray:
    a, b = (b, a) if is_second_larger(a.shape, b.shape) else (a, b)
    return _clamped(on_codes(_define_add, a, b, to=to, types=(a.qtype, b.qtype)), activation)


def _multiply(a: QArray, b: QArray, *, to: QParams, activation: Any = None) -> QArray:
    return _clamped(on_codes(_define_multiply, a, b, to=to), activation)


def _mean(x: QArray, *, to: QParams, axis: Any, keepdims: bool) -> QArray:
    sums = sum_codes(x.values, axis).sum(axis, np.int32, keepdims=keepdims)
    options = {"count": math.prod(x.shape[i] for i in axis), "qtype": to.qtype}
    return QArray(by_element(_define_mean, sums, *_scalars(x), *_scalars(to), **options), to)


def _average_pool(x: QArray, *, to: QParams, activation: Any = None, **window: Any) -> QArray:
    """Sums the dequantized pixels of each window in order. One whole window is a mean."""
    windows = as_windows(x.shape[1:3], window["window"], window["strides"], window["padding"])
    if windows.window == x.shape[1:3] and not any(windows.padding):
        return _clamped(_mean(x, to=to, axis=(1, 2), keepdims=True), activation)

    def totals(images: jax.Array) -> jax.Array:
        taps = patches(images, jnp.float32(0), windows)
        return sum_in_order(jnp.moveaxis(jax.lax.collapse(taps, 3, 5), 3, -1))

    sums, counts = (
        totals(opaque(x.dequantize())),
        totals(jnp.ones((1, *x.shape[1:3], 1), np.float32)),
    )
    codes = by_element(_define_average, sums, counts, *_scalars(to), qtype=to.qtype)
    return _clamped(QArray(codes, to), activation)


def _softmax(target: Target, x: QArray, *mask: Any, to: QParams, beta: float) -> Any:
    if x.qtype.bits <= 8 and not mask:
        return on_rows(_define_softmax, x, to=to, beta=beta)
    if mask:
        return KINDS["softmax"].in_integers(target, x, *mask, to=to, beta=beta)
    return ops.softmax(x, to=to, beta=beta, rounding=_ROUNDING)


def _function(kind: str, target: Target, x: QArray, *, to: QParams, **options: Any) -> QArray:
    return as_table(_define_function, x, to=to, kind=kind, options=tuple(options.items()))


def _fused_in_8_bits(fused: Callable[..., Any], otherwise: Callable[..., Any]) -> Any:
    """Returns a layer that runs `fused` on 8-bit inputs, and `otherwise` on wider ones."""

    def compute(target: Target, x: QArray, *others: Any, **options: Any) -> Any:
        return (fused if x.qtype.bits <= 8 else otherwise)(x, *others, **options)

    return compute


def _unfused(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a layer that runs an operator of `ops` with the rounding of its float definition."""

    def compute(*inputs: QArray, activation: Any = None, **options: Any) -> QArray:
        return _clamped(operator(*inputs, rounding=_ROUNDING, **options), activation)

    return compute


def _wide_average_pool(x: QArray, *, to: QParams, **options: Any) -> QArray:
    return QArray(_unfused(ops.avg_pool)(x, **options).values, to)


def _quantize(target: Target, x: jax.Array, *, to: QParams, **sums: Any) -> Any:
    return KINDS["quantize"].in_integers(target, x, to=to, **sums) if sums else quantize(x, to)


TARGETS["onnxruntime"] = Target(
    name="onnxruntime",
    operators={
        "dense": on_any_target(dense, rounding=_ROUNDING),
        "conv": on_any_target(functools.partial(run_product, ops.conv, _ROUNDING)),
        "conv_transpose": on_any_target(
            functools.partial(run_product, ops.conv_transpose, _ROUNDING)
        ),
        "matmul": lambda _, a, b, to: run_product(ops.matmul, _ROUNDING, a, w=b, to=to),
        "add": _fused_in_8_bits(_add, _unfused(ops.add)),
        "multiply": _fused_in_8_bits(_multiply, _unfused(ops.multiply)),
        "mean": _fused_in_8_bits(_mean, _unfused(ops.mean)),
        "avg_pool": _fused_in_8_bits(_average_pool, _wide_average_pool),
        "softmax": _softmax,
        "quantize": _quantize,
        "requantize": lambda _, x, to: requantize(x, to, rounding=_ROUNDING),
        **{
            kind: on_any_target(_unfused(getattr(ops, kind)))
            for kind in ("subtract", "divide", "prelu", "squared_difference", "sum")
        },
        **{kind: functools.partial(_function, kind) for kind in _FUNCTIONS},
    },
    max_pair_sum=MAX_PAIR_SUM,
    runs_tflite=False,
    dynamic_rows="symmetric",  # A zero point for each row would take another pass over the result.
    # Its products have about XNNPACK's relative speeds. These kinds are slow in integers, since it
    # converts them to floats or computes them one code at a time.
    speeds=XNNPACK_SPEEDS._replace(
        slow_in_integers={
            **dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "log_softmax"), 0.3),
            **{"gelu": 0.5, "hard_swish": 0.4, "table": 0.4, "softmax": 3.2, "matmul": 0.03},
        }
    ),
)
