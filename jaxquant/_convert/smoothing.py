"""SmoothQuant: moves the outliers of a normalization's channels into the dense layers after it.

These read a twin of the normalization, whose channels are divided by what their rows of weights
are multiplied with. Other readers keep the original.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxquant._convert.nodes import Node, Read
from jaxquant._convert.plan import Plan
from jaxquant._convert.scales import SMOOTHED, SMOOTHING, Scales
from jaxquant._tracing.reproducible import combine


def dense_readers(plan: Plan) -> dict[Node, list[Node]]:
    """Those of each normalization that has any."""
    found: dict[Node, list[Node]] = {}
    for node in plan.nodes:
        if node.kind == "dense" and node.inputs[0].is_norm:
            found.setdefault(node.inputs[0], []).append(node)
    return found


def factors_of(extremes: np.ndarray, matrices: list[Any], strength: float) -> np.ndarray:
    """From each channel's least and greatest value, and the weights that read it."""
    sizes = abs(extremes).max(0)
    weights = np.max([abs(np.asarray(w)).max(1) for w in matrices], 0)
    # A channel that was silent, or that no weight reads, says nothing of its size.
    sizes, weights = (np.maximum(a / max(a.max(), 1e-30), 2.0**-10) for a in (sizes, weights))
    factors = sizes**strength / weights ** (1 - strength)
    return (factors / np.median(factors)).astype(np.float32)


def _divided(constants: Any, factors: Any, read: Read) -> dict[str, Any]:
    return {name: combine("div", vector, factors) for name, vector in constants(read).items()}


def _multiplied(constants: Any, factors: Any, read: Read) -> dict[str, Any]:
    own = constants(read)
    return own | {"w": combine("mul", own["w"], factors.reshape(-1, 1))}


def with_smoothing(plan: Plan, scales: Scales) -> Plan:
    if not any(str(key).endswith(SMOOTHING) for key in scales):
        return plan
    nodes: dict[str, Node] = {}
    for node in plan.nodes:
        copy = dataclasses.replace(node, inputs=[nodes[source.name] for source in node.inputs])
        nodes[node.name] = copy
        if node.is_norm and node.name + SMOOTHING in scales:
            constants = functools.partial(
                _divided, node.constants, scales[node.name + SMOOTHING].scale
            )
            twin = dataclasses.replace(copy, name=node.name + SMOOTHED, constants=constants)
            nodes[twin.name] = twin
        elif node.kind == "dense" and (source := node.inputs[0].name) + SMOOTHING in scales:
            copy.inputs, factors = [nodes[source + SMOOTHED]], scales[source + SMOOTHING].scale
            copy.constants = functools.partial(_multiplied, node.constants, factors)
    return plan._replace(nodes=list(nodes.values()), outputs=[nodes[y.name] for y in plan.outputs])
