"""The integer layer of a node. `simulate` and `convert` both take theirs from here."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._model.analysis.nodes import Node
from jaxquant._model.analysis.precise import bind_precisely, combine
from jaxquant._model.reals import in_float
from jaxquant._model.scales import (
    FIXED_RANGES,
    KEEPING,
    WEIGHTED,
    Scales,
    float_key,
    runs_in_float,
    weights_key,
)
from jaxquant._primitives.quantize import quantize
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams
from jaxquant.ops._activations import spanning
from jaxquant.ops._preparation import quantize_bias


def result_params(node: Node, scales: Scales, inputs: Sequence[Any]) -> QParams | None:
    """From those of its inputs."""
    if not node.is_real:
        return None
    if runs_in_float(node, scales):
        return scales[float_key(node)]
    if node.kind in FIXED_RANGES:
        return spanning(inputs[0].qtype, *FIXED_RANGES[node.kind])
    return inputs[0] if node.kind in KEEPING else scales[node.name]


def kind_and_options(node: Node, scales: Scales) -> tuple[str, dict[str, Any]]:
    if runs_in_float(node, scales):
        return "float", {"function": functools.partial(in_float, node)}
    if node.kind == "stop_gradient":
        return "reshape", {"shape": (-1, *node.shape[1:])}
    return node.kind, {} if node.kind == "table" else node.options


def weight_params(node: Node, constants: dict[str, Any], scales: Scales, x: QParams) -> QParams:
    """The given ones, but with any scale raised that would make the bias overflow int32."""
    params = scales[weights_key(node)]
    least = combine("div", abs(constants["bias"]) * 2.0**-30, x.scale)
    least = jax.lax.stop_gradient(least if params.scale.ndim else least.max())
    return params._replace(scale=jnp.where(params.scale < least, least, params.scale))


def integer_arrays(
    node: Node, constants: dict[str, Any], scales: Scales, inputs: Sequence[Any]
) -> dict[str, Any]:
    """The arrays of its layer, from its float `constants` and the parameters of its inputs."""
    to = result_params(node, scales, inputs)
    arrays: dict[str, Any] = {} if to is None else {"to": to}
    if runs_in_float(node, scales):
        arrays["constants"] = constants
    elif node.kind in WEIGHTED:
        w = quantize(constants["w"], weight_params(node, constants, scales, inputs[0]))
        arrays |= {"w": w, "bias": quantize_bias(constants["bias"], inputs[0], w)}
    elif node.kind == "constant":
        arrays["values"] = quantize(constants["values"], arrays["to"]).values
    elif node.kind == "table":
        qtype = inputs[0].qtype
        codes = np.arange(256, dtype=np.uint8).view(qtype.dtype).clip(qtype.qmin, qtype.qmax)
        reals = [QArray(codes, inputs[0]).dequantize()]
        results = node.options["function"](constants["constants"], reals, bind_precisely)
        arrays["table"] = quantize(results, arrays["to"]).values
    return arrays
