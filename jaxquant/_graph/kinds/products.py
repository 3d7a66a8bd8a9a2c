"""Dense layers, convolutions, and the product of two activations."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant import ops
from jaxquant._calibration.dynamic import quantize_dynamic
from jaxquant._graph.kind import Kind, always, on_any_target, unless_broadcast
from jaxquant._primitives.quantize import quantize
from jaxquant._primitives.requantize import requantize
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape
from jaxquant._types.qtype import QASYMM8_SIGNED, QSYMM16, WEIGHT_TYPE
from jaxquant.ops._products.finish import finish_apart
from jaxquant.ops._products.wide_primitive import WideBias
from jaxquant.ops._shared.operands import to_rank
from jaxquant.ops.formats.packed import unpacked

# The type to which a product of floats quantizes its input, by its option `dynamic`.
DYNAMIC_TYPES = {"asymmetric": QASYMM8_SIGNED, "symmetric": WEIGHT_TYPE}


def run_product(
    operator: Callable[..., Any],
    rounding: str,
    x: QArray,
    *,
    w: Any,
    bias_high: Any = None,
    has_int32_sums: bool = False,
    shares_sums: bool = False,
    **options: Any,
) -> Any:
    """Runs `ops.matmul` or a convolution as a layer, which rounds in the named mode.

    Only layers of 16-bit codes that come from a file have `bias_high` or `has_int32_sums`. With
    `shares_sums`, the output stage runs apart, so XLA can merge layers that differ only in it.
    """
    to, is_fixed_point = options["to"], rounding != "float64"
    if bias_high is not None:
        options["bias"] = WideBias(options["bias"], bias_high)
    if x.qtype.bits <= 8 and isinstance(to, QParams) and to.qtype.bits > 8 and is_fixed_point:
        x = requantize(x, QParams(x.scale.reshape(()), 0, QSYMM16))
    sums_in_int32 = has_int32_sums and "bias" in options and is_fixed_point
    if sums_in_int32 or (shares_sums and x.qtype.bits <= 8):
        return finish_apart(operator, x, w, rounding=rounding, **options)
    return operator(x, w, rounding=rounding, **options)


def dense(
    x: QArray,
    *,
    w: Any,
    flattens: bool,
    rounding: str = "float64",
    run: Any = run_product,
    **options: Any,
) -> Any:
    rows = ops.reshape(x, (-1, w.shape[0])) if flattens else x
    return run(ops.matmul, rounding, rows, w=w, **options)


def computed_dense(target: Any, x: QArray, w: QArray, **arguments: Any) -> Any:
    """Runs a dense layer whose weights are a tensor, of the shape (columns, depth)."""
    return target.compute("dense", x, w=ops.transpose(w, (1, 0)), **arguments)


def _conv_in_float(
    kind: str, x: jax.Array, *, w: Any, bias: Any, groups: int, strides: Any, **window: Any
) -> jax.Array:
    is_transposed = kind == "conv_transpose"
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


def _dense_in_float(x: jax.Array, *, w: Any, bias: Any, flattens: bool) -> jax.Array:
    rows = x.reshape(-1, w.shape[0]) if flattens else x
    return rows @ w + to_rank(bias, rows.ndim)


def real_weights(w: Any) -> jax.Array:
    """Returns the floats that a layer's weights stand for, however they are stored."""
    w = unpacked(w)
    return w.dequantize() if isinstance(w, QArray) else w


def quantize_examples(x: jax.Array, dynamic: str) -> QArray:
    """Quantizes each index of axis 0 over its own range, as a dynamic-range product does."""
    return quantize_dynamic(x, DYNAMIC_TYPES[dynamic], axis=0)


def _dense_on_floats(
    x: jax.Array, *, w: Any, bias: Any, flattens: bool, dynamic: str | None = None
) -> jax.Array:
    """Computes a dense layer on floats. With `dynamic`, it first quantizes each row in that way."""
    if dynamic is None:
        return _dense_in_float(x, w=real_weights(w), bias=bias, flattens=flattens)
    rows = quantize_examples(x.reshape(-1, w.shape[0]), dynamic)
    if isinstance(w, QArray) and w.scale.shape[0] > 1:  # An integer product takes no blocks.
        sums = rows.dequantize() @ w.dequantize()
    else:
        sums = ops.matmul(rows, w, to=np.float32)
    return (sums + bias[None]).reshape(-1, *(() if flattens else x.shape[1:-1]), w.shape[1])


def _conv_on_floats(
    kind: str, x: jax.Array, *, w: Any, bias: Any, dynamic: str | None = None, **window: Any
) -> jax.Array:
    """Computes a convolution on floats. With `dynamic`, it first quantizes each image."""
    if dynamic is None:
        return _conv_in_float(kind, x, w=real_weights(w), bias=bias, **window)
    sums = getattr(ops, kind)(quantize_examples(x, dynamic), w, to=np.float32, **window)
    return sums + to_rank(bias, x.ndim)


def is_pointwise(weights_shape: Shape, options: Mapping[str, Any]) -> bool:
    """Returns whether a convolution is a dense layer on each pixel."""
    is_padded = not isinstance(options["padding"], str) and np.any(options["padding"])
    return {*weights_shape[:2], *options["strides"], options["groups"]} == {1} and not is_padded


def _weights_and_bias(constants: Any, options: Any, params: Any) -> dict[str, Any]:
    return {"w": quantize(constants["w"], params.weights), "bias": params.bias}


KINDS = [
    Kind(
        name="dense",
        in_integers=on_any_target(dense),
        in_float=_dense_in_float,
        float_layer=_dense_on_floats,
        integer_arrays=_weights_and_bias,
        has_weights=True,
        input_widths=("at most",),
        keeps_examples_apart=lambda use: len(use.shape) > 1,
    ),
    *(
        Kind(
            name=name,
            in_integers=on_any_target(functools.partial(run_product, getattr(ops, name), "double")),
            in_float=functools.partial(_conv_in_float, name),
            float_layer=functools.partial(_conv_on_floats, name),
            integer_arrays=_weights_and_bias,
            has_weights=True,
            input_widths=("same",),
            keeps_examples_apart=always,
        )
        for name in ("conv", "conv_transpose")
    ),
    Kind(
        name="computed_dense",
        in_integers=computed_dense,
        input_widths=("same", "at most"),
        keeps_examples_apart=lambda use: len(use.shape) > 1 and not use.inputs_vary[1],
    ),
    Kind(
        name="matmul",
        in_integers=lambda target, a, b, to: run_product(ops.matmul, "double", a, w=b, to=to),
        in_float=jnp.matmul,
        input_widths=("same", "at most"),
        keeps_examples_apart=lambda use: len(use.shape) > 2 and unless_broadcast(use),
    ),
]
