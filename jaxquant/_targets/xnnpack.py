"""The target for LiteRT's default interpreter on x86-64: XNNPACK, or else optimized kernels.

The formulas take the operands that `on_codes` gives, and all their float arithmetic is float32.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant import ops
from jaxquant._graph.kind import on_any_target
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.kinds.activations import RELU
from jaxquant._graph.kinds.products import computed_dense, dense, run_product
from jaxquant._graph.layer import Layer
from jaxquant._graph.limits import limit_of
from jaxquant._graph.target import TARGETS, Target
from jaxquant._primitives.arithmetic import centre, divide, multiply, narrow, round_float, to_codes
from jaxquant._primitives.dequantize import define_dequantize
from jaxquant._primitives.multiplier import rescale_by_ratio
from jaxquant._primitives.requantize import requantize
from jaxquant._types.arguments import is_concrete
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, nearest_zero_point
from jaxquant._types.qtype import QType
from jaxquant.ops._elementwise.binary import combine
from jaxquant.ops._movement.resize import WHOLE, Sampling, blend
from jaxquant.ops._products.finish import finish_apart
from jaxquant.ops._shared.clamp import as_bounds
from jaxquant.ops._shared.formulas import as_table, by_element, on_rows
from jaxquant.ops._shared.sums import sum_codes, sum_in_order
from jaxquant.ops._shared.tables import look_up

_IN_FLOAT64 = {"sigmoid": jax.nn.sigmoid, "tanh": jnp.tanh, "square": jnp.square}


def _inverse(x: jax.Array) -> jax.Array:
    return divide(jnp.float32(1), x)


def _round_to_codes(steps: jax.Array, zero_point: jax.Array, qtype: QType) -> jax.Array:
    """Returns codes for a number of quantization steps, adding the zero point before rounding."""
    return to_codes(jnp.round(steps + zero_point.astype(np.float32)), jnp.int32(0), qtype)


def _define_clamp(*operands: jax.Array, qtype: QType, bounds: tuple[float, float]) -> jax.Array:
    """Clamps codes to the bounds of a fused activation, rounded as XNNPACK rounds them."""
    codes, _, _, scale, zero_point = operands
    ends = (_round_to_codes(divide(jnp.float32(b), scale), zero_point, qtype) for b in bounds)
    return jnp.clip(codes, *ends)


def _define_function(*operands: jax.Array, qtype: QType, name: str) -> jax.Array:
    reals = narrow(_IN_FLOAT64[name](define_dequantize(*operands[:3]).astype(np.float64)))
    return _round_to_codes(multiply(reals, _inverse(operands[3])), operands[4], qtype)


def _define_quantize(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array, *, qtype: QType
) -> jax.Array:
    return to_codes(jnp.round(multiply(x, _inverse(scale))), zero_point, qtype)


def _define_leaky_relu(*operands: jax.Array, qtype: QType, slope: float) -> jax.Array:
    """Computes leaky ReLU with multipliers of 8 fraction bits. With slope 1, it requantizes."""
    codes, input_scale, input_zero_point, scale, zero_point = operands
    x, above = centre(codes, input_zero_point), divide(input_scale, scale)
    below = multiply(above, jnp.float32(slope))
    fits = (above >= 2.0**-8) & (above <= 128) & (abs(below) >= 2.0**-8) & (below <= 128)
    fits &= below >= -(2**15 - 1) / 256
    steps = x * jnp.round(256 * jnp.where(x > 0, above, below)).astype(np.int32) + 128 >> 8
    mode, sign = "double_up" if slope == 1 else "double", -1 if slope < 0 else 1
    builtin = jnp.where(
        x < 0,
        rescale_by_ratio(sign * x, (input_scale, abs(slope)), scale, mode),
        rescale_by_ratio(x, (input_scale,), scale, mode),
    )
    return to_codes(jnp.where(fits, steps.astype(np.int64), builtin), zero_point, qtype)


def _define_round_sums(*operands: jax.Array, qtype: QType, count: int, is_mean: bool) -> jax.Array:
    """Computes the codes of a sum or a mean from the int32 sums of `count` raw codes."""
    sums, input_scale, input_zero_point, scale, zero_point = operands
    factor = divide(input_scale, scale)
    if qtype.bits > 8:
        steps = round_float(multiply(sums.astype(np.float32), factor), "half_away")
        return to_codes(steps, zero_point, qtype)
    factor = multiply(factor, jnp.float32(np.float32(1) / np.float32(count if is_mean else 1)))
    offsets = multiply(jnp.float32(-count), input_zero_point.astype(np.float32))
    offset = multiply(offsets, factor) + zero_point.astype(np.float32)
    codes = jnp.round(multiply(sums.astype(np.float32), factor) + offset)
    return to_codes(codes, jnp.int32(0), qtype)


def _exponentials(codes: jax.Array, scale: jax.Array, beta: float) -> tuple[jax.Array, jax.Array]:
    """Returns exp(beta * (x - max(x))) for each row, and its sum, taken from left to right."""
    distances: Any = np.arange(256, dtype=np.float32).reshape((1,) * (scale.ndim - 1) + (-1,))
    exponents = multiply(multiply(-scale, jnp.float32(beta)), distances)
    table = narrow(jnp.exp(exponents.astype(np.float64)))
    below = codes.max(-1, keepdims=True).astype(np.int32) - codes.astype(np.int32)
    entries = jnp.take_along_axis(table, below, -1, mode="promise_in_bounds")
    return entries, sum_in_order(entries)[..., None]


def _define_softmax(*operands: jax.Array, qtype: QType, beta: float) -> jax.Array:
    codes, input_scale, _, scale, zero_point = operands
    entries, total = _exponentials(codes, input_scale, beta)
    steps = multiply(entries, _inverse(multiply(total, scale)))
    rounded = round_float(steps, "half_away") if qtype.signed else jnp.trunc(steps + 0.5)
    return to_codes(rounded, zero_point, qtype)


def _define_log_softmax(*operands: jax.Array, qtype: QType) -> jax.Array:
    codes, input_scale, _, scale, zero_point = operands
    logarithm = narrow(jnp.log(_exponentials(codes, input_scale, 1)[1].astype(np.float64)))
    reals = codes.astype(np.float32)
    offset = divide(multiply(reals.max(-1, keepdims=True), input_scale) + logarithm, scale)
    steps = jnp.round(multiply(reals, divide(input_scale, scale)) - offset)
    return to_codes(steps, zero_point, qtype)


def _blends(sampling: Sampling) -> np.ndarray:
    """Returns, for each output pixel of an axis, its two input pixels and the second's weight."""
    above, below = map(np.float32, sampling.step())
    step, half = above / below, np.float32(0.5 if sampling.half_pixel_centers else 0)
    positions = np.arange(sampling.pixels, dtype=np.float32) * step + (step * half - half)
    positions = positions.clip(0, sampling.size - 1)
    first = np.floor(positions)
    parts = first, np.minimum(first + 1, sampling.size - 1), np.rint((positions - first) * WHOLE)
    return np.stack(parts, -1).astype(np.int32)


def _resize(target: Target, x: QArray, *, to: QParams, size: Any, method: str, **flags: Any) -> Any:
    """Resizes bilinearly and rounds ties up, which is away from zero once codes are unsigned."""
    blends = [_blends(Sampling(*pair, **flags)) for pair in zip(x.shape[1:3], size, strict=True)]
    if x.values.dtype == np.uint8:
        return blend(x.values, blends, "half_away")
    flipped = np.arange(256, dtype=np.uint8) ^ np.uint8(128)
    blended = blend(look_up(x.values, jnp.asarray(flipped)), blends, "half_away")
    return look_up(blended, jnp.asarray(flipped.view(np.int8)))


def _clamped(operator: Callable[..., Any], *xs: Any, activation: Any = None, **options: Any) -> Any:
    """Runs an operator, and rounds the bounds of its activation as XNNPACK does."""
    if activation in (None, RELU) or not isinstance(options["to"], QParams):
        return operator(*xs, activation=activation, **options)
    unclamped = operator(*xs, **options)
    return as_table(_define_clamp, unclamped, to=options["to"], bounds=activation)


def _by_eights(operator: Any, x: QArray, **options: Any) -> Any:
    """Runs a LiteRT kernel that rounds whole groups of eight channels one way, the rest another."""
    both = [run_product(operator, mode, x, **options).values for mode in ("double_up", "double")]
    channels = jax.lax.broadcasted_iota(np.int32, both[0].shape, 3)
    return jnp.where(channels < both[0].shape[3] // 8 * 8, *both)


def _product(
    operator: Any,
    rounding: str,
    x: QArray,
    *,
    has_int32_sums: bool = False,
    is_delegated: bool = True,
    **options: Any,
) -> Any:
    """Runs a layer with weights. `rounding` is that of the layers that XNNPACK leaves to LiteRT."""
    to, weights = options["to"], options["w"].qtype
    if has_int32_sums:
        return run_product(functools.partial(finish_apart, operator), "double_up", x, **options)
    if x.qtype.bits > 8 or (isinstance(to, QParams) and to.qtype.bits > 8):
        return run_product(operator, rounding, x, **options)
    if not is_delegated and options.get("groups", 1) > 1 and options["w"].shape[2] == 1:
        return _by_eights(operator, x, **options)
    if not is_delegated or (rounding == "float64" and weights.signed and not weights.symmetric):
        return run_product(operator, "double_up", x, **options)
    return _clamped(functools.partial(run_product, operator, "half_even"), x, **options)


def _matmul(target: Target, a: QArray, b: QArray, *, to: QParams, is_delegated: Any = None) -> Any:
    """Multiplies activations, by XNNPACK only if `b` has the zero point 0.

    Without `is_delegated`, which says so in advance, both forms are computed and one is selected.
    """

    def compute(run: Any) -> jax.Array:
        return run(ops.matmul, "double", a, w=b, to=to).values

    if is_delegated is not None:
        return compute(_product if is_delegated else run_product)
    return jnp.where(b.zero_point.reshape(()) == 0, compute(_product), compute(run_product))


def _conv_transpose(target: Target, x: QArray, *, is_delegated: bool = True, **options: Any) -> Any:
    if options.pop("has_int32_sums", False):
        return _by_eights(functools.partial(finish_apart, ops.conv_transpose), x, **options)
    rounding = "double" if is_delegated or x.qtype.signed else "double_up"
    return (_product if is_delegated else run_product)(ops.conv_transpose, rounding, x, **options)


def _arithmetic(
    kind: str, target: Target, *xs: QArray, is_square: bool = False, **options: Any
) -> Any:
    def compute(a: QArray, b: QArray, *, to: QParams, activation: Any = None) -> QArray:
        if is_square:
            square = as_table(_define_function, a, to=to, name="square")
            return ops.clip(square, *as_bounds(activation), rounding="double")
        return combine(f"xnnpack_{kind}", a, b, to, "double", ["double"], as_bounds(activation))

    if not _has_8_bit_input(*xs, **options):
        return KINDS[kind].in_integers(target, *xs, **options)
    return _clamped(compute, *xs, **options)


def _mean_or_sum(
    kind: str, target: Target, x: QArray, *, to: QParams, axis: Any, keepdims: bool
) -> Any:
    sums = sum_codes(x.values, axis).sum(axis, np.int32, keepdims=keepdims)
    parameters = x.scale, x.zero_point, to.scale, nearest_zero_point(to.zero_point, to.qtype)
    options = {"count": math.prod(x.shape[i] for i in axis), "is_mean": kind == "mean"}
    scalars = (parameter.reshape(()) for parameter in parameters)
    return by_element(_define_round_sums, sums, *scalars, qtype=to.qtype, **options)


def _quantize(target: Target, x: jax.Array, *, to: QParams) -> jax.Array:
    zero_point = nearest_zero_point(to.zero_point, to.qtype)
    return by_element(_define_quantize, x, to.scale, zero_point, qtype=to.qtype)


def _requantize(target: Target, x: QArray, *, to: QParams) -> QArray:
    if x.qtype.dtype == to.qtype.dtype:
        return as_table(_define_leaky_relu, x, to=to, slope=1.0)
    return requantize(x, to, rounding="double_up")


def _has_8_bit_input(x: QArray, *others: Any, to: QParams, **options: Any) -> bool:
    return x.qtype.bits <= 8


def _only_if(kind: str, operator: Any, applies: Any = _has_8_bit_input) -> dict[str, Any]:
    """Returns an entry that runs `operator` where it `applies`, and else the kind's own form."""

    def compute(target: Target, *inputs: Any, **options: Any) -> Any:
        chosen = operator if applies(*inputs, **options) else KINDS[kind].in_integers
        return chosen(target, *inputs, **options)

    return {kind: compute}


def _options_of(
    kind: str,
    inputs: Sequence[Layer],
    is_from_file: bool = False,
    computes_shape: bool = False,
    has_int4: bool = False,
) -> dict[str, Any]:
    """Returns the options that record which kernel the interpreter picks for a new layer."""
    if not any(x.holds_codes for x in inputs):
        return {}
    if kind == "matmul" and is_concrete(zero_point := inputs[1].arrays["to"].zero_point):
        return {"is_delegated": bool(np.round(np.asarray(zero_point)) == 0)}
    if has_int4 and inputs[0].dtype == "int8" and (kind == "conv" or inputs[0].shape[-1] % 2):
        return {"is_delegated": False}
    if kind == "conv_transpose" and computes_shape and inputs[0].dtype != "int16":
        return {"is_delegated": False}
    is_square = is_from_file and kind == "multiply" and inputs[0] is inputs[1]
    return {"is_square": True} if is_square else {}


def _takes_int4(operator: str, dtype: str, w: QArray) -> bool:
    """Returns whether XNNPACK runs the operator with INT4 weights, and does not fall back."""
    return operator in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP") and math.prod(w.shape[1:]) % 2 == 0


def _check_layer(layer: Layer, inputs: Sequence[Layer]) -> None:
    if layer.kind in ("max_pool", "pad", "resize") and not layer.has_params_of(inputs[0]):
        raise ValueError('XNNPACK needs it to keep its input\'s parameters; use target="reference"')
    if layer.kind == "dense" and layer.dtype != "uint8":
        w = layer.arrays["w"]
        # A file cannot show that the type is not symmetric, on which the rounding depends.
        if not (w.qtype.symmetric or np.asarray(w.zero_point).any()):
            raise ValueError(f"weights whose zero points are 0 must be symmetric, got {w.qtype}")


TARGETS["xnnpack"] = Target(
    name="xnnpack",
    operators=dict[str, Any](
        {
            "dense": on_any_target(dense, run=_product),
            "conv": on_any_target(functools.partial(_product, ops.conv, "double")),
            "computed_dense": functools.partial(computed_dense, is_delegated=False),
            "conv_transpose": _conv_transpose,
            "matmul": _matmul,
            "sum": functools.partial(_mean_or_sum, "sum"),
            "max_pool": functools.partial(_clamped, KINDS["max_pool"].in_integers),
        }
    )
    | _only_if("mean", functools.partial(_mean_or_sum, "mean"))
    | {kind: functools.partial(_arithmetic, kind) for kind in ("add", "subtract", "multiply")}
    | _only_if("sigmoid", lambda _, x, to: as_table(_define_function, x, to=to, name="sigmoid"))
    | _only_if("tanh", lambda _, x, to: as_table(_define_function, x, to=to, name="tanh"))
    | _only_if(
        "leaky_relu",
        lambda _, x, to, negative_slope: as_table(
            _define_leaky_relu, x, to=to, slope=negative_slope
        ),
    )
    | _only_if(
        "softmax",
        on_any_target(functools.partial(on_rows, _define_softmax)),
        lambda x, *mask, **_: x.qtype.bits <= 8 and not mask,
    )
    | _only_if(
        "log_softmax",
        on_any_target(functools.partial(on_rows, _define_log_softmax)),
        lambda x, **options: "beta" not in options,
    )
    | _only_if("resize", _resize, lambda x, method, **_: x.qtype.bits <= 8 and method == "bilinear")
    | _only_if("quantize", _quantize, lambda x, **arrays: "sums" not in arrays)
    | _only_if("requantize", _requantize, lambda x, to: max(x.qtype.bits, to.qtype.bits) <= 8),
    options_of=_options_of,
    limit_of=functools.partial(limit_of, limits_bytes=True),
    check_layer=_check_layer,
    takes_int4=_takes_int4,
    resizes_transposed_conv=True,
    chooses_dynamic_range=True,
)
