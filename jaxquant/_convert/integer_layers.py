"""The integer layer of a node. `simulate` and `convert` both take theirs from here."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._convert.nodes import Node
from jaxquant._convert.scales import Scales, float_key, runs_in_float, weights_key
from jaxquant._graph.kind import Quantization
from jaxquant._graph.kinds import KINDS
from jaxquant._tracing.reproducible import combine
from jaxquant._types.qparams import QParams
from jaxquant.ops._activations import spanning


def result_params(node: Node, scales: Scales, inputs: Sequence[Any]) -> QParams | None:
    """The parameters of the node's result, given those of its inputs."""
    if not node.is_real:
        return None
    if runs_in_float(node, scales):
        return scales[float_key(node)]
    if isinstance(fixed_range := node.record.result_params, tuple):
        return spanning(inputs[0].qtype, *fixed_range)
    return inputs[0] if node.record.keeps_params else scales[node.name]


def kind_and_options(node: Node, scales: Scales) -> tuple[str, dict[str, Any]]:
    if runs_in_float(node, scales):
        return "float", {"function": node.in_float}
    return node.kind, {name: value for name, value in node.options.items() if name != "function"}


def weight_params(node: Node, constants: dict[str, Any], scales: Scales, x: QParams) -> QParams:
    """The weights' parameters, with any scale raised that would make the bias overflow int32."""
    params = scales[weights_key(node)]
    least = combine("div", abs(constants["bias"]) * 2.0**-30, x.scale)
    least = jax.lax.stop_gradient(least if params.scale.ndim else least.max())
    return params._replace(scale=jnp.where(params.scale < least, least, params.scale))


def integer_arrays(
    node: Node, constants: dict[str, Any], scales: Scales, inputs: Sequence[Any]
) -> dict[str, Any]:
    """The arrays of its layer, from its float `constants` and the parameters of its inputs."""
    kind, to = KINDS[kind_and_options(node, scales)[0]], result_params(node, scales, inputs)
    of_weights = weight_params(node, constants, scales, inputs[0]) if kind.has_weights else None
    arrays = kind.integer_arrays(constants, node.options, Quantization(inputs, to, of_weights))
    return arrays if to is None else {"to": to, **arrays}
