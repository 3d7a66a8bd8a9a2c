"""The names under which a plan's parameters are kept."""

from collections.abc import Container, Mapping
from typing import Any

from jaxquant._convert.nodes import Node
from jaxquant._convert.plan import Plan
from jaxquant._primitives.checks import check_params
from jaxquant._types.qparams import QParams

Scales = Mapping[str, QParams]


def weights_key(node: Node) -> str:
    return f"{node.name}/weights"


def float_key(node: Node) -> str:
    return f"{node.name}/float"


def keys_of(node: Node, is_in_float: bool) -> list[str]:
    """The keys of the node's scales. The key of its result comes first."""
    if node.record.keeps_params or not node.is_real:
        return []
    if node.kind == "float" or (is_in_float and node.kind not in ("input", "constant")):
        return [float_key(node)]
    if node.record.result_params != "own":
        return []
    return [node.name, weights_key(node)] if node.record.has_weights else [node.name]


def runs_in_float(node: Node, scales: Container[str]) -> bool:
    return node.kind == "float" or float_key(node) in scales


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


def check_fit(plan: Plan, scales: Scales) -> None:
    nodes = {key: node for node in plan.nodes for key in keys_of(node, runs_in_float(node, scales))}
    missing = [key for key in nodes if key not in scales]
    extra = [str(key) for key in scales if key not in nodes]
    problems = [f"lack {', '.join(missing)}"] * bool(missing)
    problems += [f"have {', '.join(extra)}, which fn has not"] * bool(extra)
    for key in nodes.keys() & scales.keys():
        params = scales[key]
        shapes = {(), nodes[key].shape[-1:]} if key == weights_key(nodes[key]) else {()}
        if not {params.scale.shape, params.zero_point.shape} <= shapes:
            wanted = " or ".join(map(str, sorted(shapes)))
            problems.append(f"have shape {params.scale.shape} for {key}, where {wanted} fits")
    if problems:
        raise ValueError(
            f"scales must be made for this function, but they {'; and '.join(problems)}"
        )
