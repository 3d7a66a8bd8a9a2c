"""Dense layers, convolutions, and the product of two activations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant import ops
from jaxquant._graph.kind import REFERENCE, Kind, always, no_arrays, rounding_by, unless_broadcast
from jaxquant._primitives.quantize import quantize
from jaxquant._types.qarray import QArray
from jaxquant.ops._operands import to_rank


def _dense(x: QArray, *, w: ops.PackedWeights, flattens: bool, **options: Any) -> QArray:
    rows = ops.reshape(x, (-1, w.shape[0])) if flattens else x
    return ops.matmul(rows, w, rounding="single", **options)


def _conv_in_float(x: jax.Array, *, w: Any, bias: Any, groups: int, **window: Any) -> jax.Array:
    sums = lax.conv_general_dilated(
        x,
        w,
        window["strides"],
        window["padding"],
        rhs_dilation=window["dilation"],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    return sums + to_rank(bias, x.ndim)


def _weights_and_bias(constants: Any, options: Any, params: Any) -> dict[str, Any]:
    return {"w": quantize(constants["w"], params.weights), "bias": params.bias}


KINDS = [
    Kind(
        name="dense",
        in_integers={REFERENCE: _dense},
        in_float=lambda x, *, w, bias, flattens: x @ w + to_rank(bias, x.ndim),
        integer_arrays=_weights_and_bias,
        result_params="own",
        has_weights=True,
        keeps_examples_apart=lambda use: len(use.shape) > 1,
    ),
    Kind(
        name="conv",
        in_integers={REFERENCE: rounding_by("double", ops.conv)},
        in_float=_conv_in_float,
        integer_arrays=_weights_and_bias,
        result_params="own",
        has_weights=True,
        keeps_examples_apart=always,
    ),
    Kind(
        name="matmul",
        in_integers={REFERENCE: rounding_by("double", ops.matmul)},
        in_float=jnp.matmul,
        integer_arrays=no_arrays,
        result_params="own",
        has_weights=False,
        keeps_examples_apart=lambda use: len(use.shape) > 2 and unless_broadcast(use),
    ),
]
