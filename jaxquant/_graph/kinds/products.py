"""Dense layers, convolutions, and the product of two activations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant import ops
from jaxquant._graph.kind import (
    MICRO,
    REFERENCE,
    XNNPACK,
    Kind,
    always,
    by_target,
    no_arrays,
    unless_broadcast,
)
from jaxquant._graph.kinds.activations import clamped_by_xnnpack
from jaxquant._primitives.quantize import quantize
from jaxquant._primitives.requantize import requantize
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QSYMM16
from jaxquant.ops._operands import to_rank
from jaxquant.ops._recipes import finish_apart
from jaxquant.ops._wide_product import WideBias


def _product(
    operator: Callable[..., Any],
    mode: str,
    target: str,
    x: QArray,
    *,
    w: Any,
    bias_high: Any = None,
    has_int32_sums: bool = False,
    shares_sums: bool = False,
    **options: Any,
) -> Any:
    """`mode` is how the target rounds, unless XNNPACK takes the layer.

    Only layers of 16-bit codes that come from a file have `bias_high` or `has_int32_sums`. With
    `shares_sums`, layers that differ only in their finish have one product, for XLA to merge.
    """
    to = options["to"]
    if bias_high is not None:
        options["bias"] = WideBias(options["bias"], bias_high)
    if x.qtype.bits <= 8 and isinstance(to, QParams) and to.qtype.bits > 8 and mode != "float64":
        x = requantize(x, QParams(x.scale.reshape(()), 0, QSYMM16))
    has_int32_sums &= "bias" in options or target == XNNPACK
    if has_int32_sums and (mode, target) != ("float64", REFERENCE):
        mode = "double_up" if target == XNNPACK else "double"
        return finish_apart(operator, x, w, rounding=mode, **options)
    if shares_sums and x.qtype.bits <= 8:
        operator = functools.partial(finish_apart, operator)
    is_of_bytes = x.qtype.bits <= 8 and (not isinstance(to, QParams) or to.qtype.bits <= 8)
    if (
        target == XNNPACK
        and is_of_bytes
        and mode == "float64"
        and w.qtype.signed
        and not w.qtype.symmetric
    ):
        mode = "double_up"  # LiteRT's own optimized kernel serves such a dense layer.
    elif target == XNNPACK and is_of_bytes:
        return clamped_by_xnnpack(operator, x, w, rounding="half_even", **options)
    return operator(x, w, rounding=mode, **options)


def _dense(target: str, x: QArray, *, w: ops.PackedWeights, flattens: bool, **options: Any) -> Any:
    rows = ops.reshape(x, (-1, w.shape[0])) if flattens else x
    return _product(
        ops.matmul, "double" if target == MICRO else "float64", target, rows, w=w, **options
    )


def _matmul(target: str, a: QArray, b: QArray, *, to: QParams, suits_xnnpack: Any = None) -> Any:
    """XNNPACK takes it only if `b` has the zero point 0. The option spares it to compute both."""

    def on(target: str) -> jax.Array:
        return _product(ops.matmul, "double", target, a, w=b, to=to).values

    if target != XNNPACK or suits_xnnpack is not None:
        return on(target if suits_xnnpack else REFERENCE)
    return jnp.where(b.zero_point.reshape(()) == 0, on(XNNPACK), on(REFERENCE))


def _conv_transpose(target: str, x: QArray, *, suits_xnnpack: bool = True, **options: Any) -> Any:
    """XNNPACK does not take one of a file that computes the shape of its result."""
    mode = "double" if suits_xnnpack or x.qtype.signed else "double_up"
    return _product(ops.conv_transpose, mode, target if suits_xnnpack else REFERENCE, x, **options)


def _conv_in_float(
    x: jax.Array,
    *,
    w: Any,
    bias: Any,
    groups: int,
    strides: Any,
    is_transposed: bool,
    **window: Any,
) -> jax.Array:
    sums = lax.conv_general_dilated(
        x,
        w,
        (1, 1) if is_transposed else strides,
        window["padding"],
        lhs_dilation=strides if is_transposed else None,
        rhs_dilation=window["dilation"],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    return sums + to_rank(bias, x.ndim)


def _weights_and_bias(constants: Any, options: Any, params: Any) -> dict[str, Any]:
    return {"w": quantize(constants["w"], params.weights), "bias": params.bias}


_CONVOLUTIONS: dict[str, Callable[..., Any]] = {
    "conv": functools.partial(_product, ops.conv, "double"),
    "conv_transpose": _conv_transpose,
}
KINDS = [
    Kind(
        name="dense",
        in_integers=by_target(_dense),
        in_float=lambda x, *, w, bias, flattens: x @ w + to_rank(bias, x.ndim),
        integer_arrays=_weights_and_bias,
        result_params="own",
        has_weights=True,
        input_widths=("at most",),
        keeps_examples_apart=lambda use: len(use.shape) > 1,
    ),
    *(
        Kind(
            name=name,
            in_integers=by_target(operator),
            in_float=functools.partial(_conv_in_float, is_transposed=name != "conv"),
            integer_arrays=_weights_and_bias,
            result_params="own",
            has_weights=True,
            input_widths=("same",),
            keeps_examples_apart=always,
        )
        for name, operator in _CONVOLUTIONS.items()
    ),
    Kind(
        name="matmul",
        in_integers=by_target(_matmul),
        in_float=jnp.matmul,
        integer_arrays=no_arrays,
        result_params="own",
        has_weights=False,
        input_widths=("same", "at most"),
        keeps_examples_apart=lambda use: len(use.shape) > 2 and unless_broadcast(use),
    ),
]
