"""SmoothQuant, which shifts the outliers of channels into the dense layers that read them.

Those layers read an 8-bit copy of the tensor with each channel divided by a factor, and multiply
their weights by it. Other readers keep the original. A normalization divides at no extra cost.
"""

import dataclasses
import functools
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.nodes import Node, Read, copy_nodes
from jaxquant._convert.scales import Choice, Choices, derived_name
from jaxquant._recipe.recipe import Recipe
from jaxquant._tracing.reproducible import combine


def dense_readers(graph: NodeGraph, recipes: Mapping[str, Recipe]) -> dict[Node, list[Node]]:
    """Returns the dense layers that read each node to smooth: a normalization or 16-bit tensor."""
    found: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.kind != "dense" or (recipe := recipes.get(node.inputs[0].origin.name)) is None:
            continue
        x = node.inputs[0]
        if recipe.smoothing is not None and (x.is_norm or recipe.codes_type.bits > 8):
            found.setdefault(x, []).append(node)
    return found


def factors_of(extremes: np.ndarray, matrices: list[Any], strength: float) -> np.ndarray:
    """Returns each channel's smoothing factor, from its extremes and the weights that read it."""
    sizes = abs(extremes).max(0)
    weights = np.max([abs(np.asarray(w)).max(1) for w in matrices], 0)
    # A channel that was always zero, or that no weight reads, says nothing of its size.
    sizes, weights = (np.maximum(a / max(a.max(), 1e-30), 2.0**-10) for a in (sizes, weights))
    factors = sizes**strength / weights ** (1 - strength)
    return (factors / np.median(factors)).astype(np.float32)


def _divided(constants: Any, factors: Any, read: Read) -> dict[str, Any]:
    return {name: combine("div", vector, factors) for name, vector in constants(read).items()}


def _multiplied(constants: Any, factors: Any, read: Read) -> dict[str, Any]:
    own = constants(read)
    return own | {"w": combine("mul", own["w"], factors.reshape(-1, 1))}


def _smoothed_copy(node: Node, factors: Any, names: Container[str]) -> list[Node]:
    """Returns the nodes that make the copy, which is the last of them."""
    name = derived_name(node, "smoothed", names)
    if node.is_norm:
        constants = functools.partial(_divided, node.constants, factors)
        return [dataclasses.replace(node, name=name, constants=constants)]
    shape = (*[1] * (len(node.shape) - 1), node.shape[-1])
    gains_name = derived_name(node, "smoothing", names)
    gains = Node("constant", [], shape, {}, name=gains_name, has_scale=False)
    gains.constants = lambda _: {"values": combine("div", np.ones(shape), factors)}
    options = {"operation": "multiply"}
    return [gains, Node("plain", [node, gains], node.shape, options, name=name, is_plain=True)]


def with_smoothing(graph: NodeGraph, choices: Choices) -> tuple[NodeGraph, Choices]:
    """Adds the smoothed copies that the choices ask for, and lets the dense layers read them."""
    nodes, added = list[Node](), Choices()
    copies, smoothed = copy_nodes(graph.nodes), dict[Node, tuple[Node, Any]]()
    for node, copy in copies.items():
        nodes.append(copy)
        if (choice := choices[node.name]).factors and choice.smoothed:
            nodes += (new := _smoothed_copy(copy, choice.factors.scale, choices))
            added |= {x.name: Choice() for x in new} | {new[-1].name: choice.smoothed}
            smoothed[node] = new[-1], choice.factors.scale
        elif node.kind == "dense" and node.inputs[0] in smoothed:
            source, factors = smoothed[node.inputs[0]]
            copy.inputs = [source]
            copy.constants = functools.partial(_multiplied, node.constants, factors)
    return graph.with_nodes(nodes, copies), choices | added
