"""The names under which a plan's parameters are kept."""

from collections.abc import Container, Mapping
from typing import Any

import jax

from jaxquant._convert.nodes import Node
from jaxquant._convert.plan import Plan
from jaxquant._graph.kind import Quantization
from jaxquant._primitives.checks import check_params
from jaxquant._types.qparams import QParams
from jaxquant.ops._activations import spanning

Scales = Mapping[str, QParams]
# These keys say something by being there, whatever they hold.
FLOAT_OUTPUTS = "float_outputs"  # the recipe had outputs="float"
EXACT_ACTIVATIONS = "exact_activations"  # calibration met values so tiny that 1e-6 matters


def weights_key(node: Node) -> str:
    return f"{node.name}/weights"


def float_key(node: Node) -> str:
    return f"{node.name}/float"


def is_measured(node: Node) -> bool:
    """Whether its result has a range of its own, if it runs in float."""
    return node.is_real and node.has_scale and (node.is_exact or not node.keeps_params)


def keys_of(node: Node, marks: Container[str]) -> list[str]:
    """The keys of the node's scales, with that of its result first.

    It runs in float if its float key is among `marks`.
    """
    if not is_measured(node):
        return []
    if node.kind in ("input", "constant"):
        return [node.name]
    if node.kind in ("float", "result") or node.is_exact or float_key(node) in marks:
        return [float_key(node)]
    if node.record.result_params != "own":
        return []
    return [node.name, weights_key(node)] if node.record.has_weights else [node.name]


def quantizations(
    plan: Plan, scales: Scales, gains: Mapping[str, jax.Array] | None = None
) -> dict[str, Quantization]:
    """The parameters of each node. `gains` widen the ranges of some."""
    found: dict[str, Quantization] = {}
    for node in plan.nodes:
        inputs = [found[source.name].result for source in node.inputs]
        result, of_weights, *_ = *(scales[key] for key in keys_of(node, scales)), None, None
        if result is None and isinstance(fixed_range := node.record.result_params, tuple):
            result = spanning(inputs[0].qtype, *fixed_range)
        elif result is None and node.is_real and (node.keeps_params or node.kind == "quantize"):
            result = inputs[0]
        if result is not None and gains and node.name in gains:
            result = result._replace(scale=result.scale * gains[node.name])
        found[node.name] = Quantization(inputs, result, of_weights)
    return found


def check_scales(scales: Any) -> dict[str, QParams]:
    if not isinstance(scales, Mapping):
        came = type(scales).__name__
        raise TypeError(f"scales must be the dict that calibrate gives, got {came}")
    for name, params in scales.items():
        try:
            check_params(f"scales[{name!r}]", params)
        except ValueError as error:
            raise ValueError(f"scales[{name!r}]: {error}") from None
    return dict(scales)


def misfits(plan: Plan, scales: Scales) -> list[str]:
    """What the scales lack, or have too much of."""
    nodes = {key: node for node in plan.nodes for key in keys_of(node, scales)}
    missing = [key for key in nodes if key not in scales]
    known = {*nodes, FLOAT_OUTPUTS, EXACT_ACTIVATIONS}
    extra = [str(key) for key in scales if key not in known]
    problems = [f"lack {', '.join(missing)}"] * bool(missing)
    problems += [f"have {', '.join(extra)}, which fn has not"] * bool(extra)
    for key in nodes.keys() & scales.keys():
        params = scales[key]
        shapes = {(), nodes[key].shape[-1:]} if key == weights_key(nodes[key]) else {()}
        if not {params.scale.shape, params.zero_point.shape} <= shapes:
            wanted = " or ".join(map(str, sorted(shapes)))
            problems.append(f"have shape {params.scale.shape} for {key}, where {wanted} fits")
    return problems
