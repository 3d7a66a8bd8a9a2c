"""The names under which a plan's parameters are kept."""

from collections.abc import Container, Mapping
from typing import Any

import jax

from jaxquant._convert.nodes import Node, Reading
from jaxquant._convert.plan import Plan
from jaxquant._graph.kind import Quantization
from jaxquant._primitives.checks import check_params
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QSYMM16
from jaxquant.ops._activations import spanning

Scales = Mapping[str, QParams]
# These keys say something by being there, whatever they hold.
FLOAT_OUTPUTS = "float_outputs"  # the recipe had outputs="float"
READINGS = Reading._fields[:-1]
# What may follow a layer's name. docs/convert.md says what each is for.
NARROW, SMOOTHING, SMOOTHED = "/narrow", "/smoothing", "/smoothed"


def weights_key(node: Node) -> str:
    return f"{node.name}/weights"


def float_key(node: Node) -> str:
    return f"{node.name}/float"


def is_measured(node: Node) -> bool:
    """Whether its result has a range of its own, if it runs in float."""
    has_own = node.is_exact or not node.keeps_params
    return node.is_real and node.has_scale and has_own and node.pixels is None


def keys_of(node: Node, marks: Container[str]) -> list[str]:
    """The keys of the node's scales, with that of its result first.

    It runs in float if its float key is among `marks`.
    """
    if not is_measured(node):
        return []
    if node.kind in ("input", "constant") or node.is_plain:
        return [node.name]
    if node.kind in ("float", "result") or node.is_exact or float_key(node) in marks:
        return [float_key(node)]
    if node.record.result_params != "own":
        return [node.name] * (node.name in marks)  # which then only says how wide its codes are
    return [node.name, weights_key(node)] if node.record.has_weights else [node.name]


def quantization_of(
    node: Node, earlier: Mapping[str, Quantization], scales: Scales
) -> Quantization:
    inputs = [earlier[source.name].result for source in node.inputs]
    result: Any
    result, of_weights, *_ = *(scales[key] for key in keys_of(node, scales)), None, None
    if isinstance(fixed := node.record.result_params, tuple) and float_key(node) not in scales:
        result = spanning((result or inputs[0]).qtype, *fixed)
    elif node.has_params_of is not None:
        result = earlier[node.has_params_of].result
    elif result is None and node.kind == "requantize":
        result = _in_other_width(inputs[0])
    elif result is None and node.is_real and (node.keeps_params or node.kind == "quantize"):
        result = inputs[0]
    return Quantization(inputs, node.pixels or result, of_weights)


def _in_other_width(params: QParams) -> QParams:
    """Bytes are widened exactly, whatever their zero point."""
    is_wide = params.qtype.bits > 8
    made = QParams(1, 0, "int8" if is_wide else QSYMM16)
    return made._replace(scale=params.scale * (256 if is_wide else 1 / 128))


def quantizations(
    plan: Plan, scales: Scales, gains: Mapping[str, jax.Array] | None = None
) -> dict[str, Quantization]:
    """The parameters of each node. `gains` widen the ranges of some."""
    found: dict[str, Quantization] = {}
    for node in plan.nodes:
        own = quantization_of(node, found, scales)
        if own.result is not None and gains and node.name in gains:
            own = own._replace(
                result=own.result._replace(scale=own.result.scale * gains[node.name])
            )
        found[node.name] = own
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
    shapes: dict[str, set[Any]] = {}  # that each key's parameters may have
    for node in plan.nodes:
        for key in keys_of(node, scales):
            shapes[key] = {(), node.shape[-1:]} if key == weights_key(node) else {()}
        if node.name + NARROW in scales:
            shapes[node.name + NARROW] = {()}
        if node.name + SMOOTHING in scales:
            shapes |= {node.name + SMOOTHING: {(), node.shape[-1:]}, node.name + SMOOTHED: {()}}
    missing = [key for key in shapes if key not in scales]
    extra = [
        str(key) for key in scales if key not in shapes and key not in (FLOAT_OUTPUTS, *READINGS)
    ]
    problems = [f"lack {', '.join(missing)}"] * bool(missing)
    problems += [f"have {', '.join(extra)}, which fn has not"] * bool(extra)
    for key in shapes.keys() & scales.keys():
        params = scales[key]
        if not {params.scale.shape, params.zero_point.shape} <= shapes[key]:
            wanted = " or ".join(map(str, sorted(shapes[key])))
            problems.append(f"have shape {params.scale.shape} for {key}, where {wanted} fits")
    return problems
