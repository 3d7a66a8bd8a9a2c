"""SmoothQuant: moves the outliers of a tensor's channels into the dense layers that read it.

These read a twin of it in 8 bits, whose channels are divided by what their rows of weights are
multiplied with. Other readers keep the original. A normalization does that division for nothing.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant._convert.nodes import Node, Read
from jaxquant._convert.plan import Plan
from jaxquant._convert.recipe import Recipe
from jaxquant._convert.scales import SMOOTHED, SMOOTHING, Scales
from jaxquant._tracing.reproducible import combine


def dense_readers(plan: Plan, recipes: Mapping[str, Recipe]) -> dict[Node, list[Node]]:
    """Those of each node that is to be smoothed: a normalization, or one of 16 bits."""
    found: dict[Node, list[Node]] = {}
    for node in plan.nodes:
        if (
            node.kind != "dense"
            or (recipe := recipes.get((x := node.inputs[0]).origin.name)) is None
        ):
            continue
        if recipe.smoothing is not None and (x.is_norm or recipe.activations.bits > 8):
            found.setdefault(x, []).append(node)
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


def _twin(node: Node, factors: Any) -> list[Node]:
    if node.is_norm:
        constants = functools.partial(_divided, node.constants, factors)
        return [dataclasses.replace(node, name=node.name + SMOOTHED, constants=constants)]
    shape = (*[1] * (len(node.shape) - 1), node.shape[-1])
    gains = Node("constant", [], shape, {}, name=node.name + SMOOTHING, has_scale=False)
    gains.constants = lambda _: {"values": combine("div", np.ones(shape), factors)}
    options = {"operation": "multiply"}
    return [
        gains,
        Node("plain", [node, gains], node.shape, options, name=node.name + SMOOTHED, is_plain=True),
    ]


def with_smoothing(plan: Plan, scales: Scales) -> Plan:
    if not any(str(key).endswith(SMOOTHING) for key in scales):
        return plan
    nodes: dict[str, Node] = {}
    for node in plan.nodes:
        copy = dataclasses.replace(node, inputs=[nodes[source.name] for source in node.inputs])
        nodes[node.name] = copy
        if node.name + SMOOTHING in scales:
            nodes |= {new.name: new for new in _twin(copy, scales[node.name + SMOOTHING].scale)}
        elif node.kind == "dense" and (source := node.inputs[0].name) + SMOOTHING in scales:
            copy.inputs, factors = [nodes[source + SMOOTHED]], scales[source + SMOOTHING].scale
            copy.constants = functools.partial(_multiplied, node.constants, factors)
    return plan._replace(nodes=list(nodes.values()), outputs=[nodes[y.name] for y in plan.outputs])
