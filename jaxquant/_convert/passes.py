"""Takes a matched graph through the passes that come before its nodes are lowered to layers."""

import dataclasses
import functools
from typing import Any

from jaxquant._convert.adjustments import with_adjustments
from jaxquant._convert.assign_types import assign_types
from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.insert_casts import insert_casts
from jaxquant._convert.nodes import Node, Read
from jaxquant._convert.scales import Choices, derived_name
from jaxquant._convert.smoothing import with_smoothing
from jaxquant._convert.typed import TypedNode
from jaxquant._graph.kinds.products import is_pointwise
from jaxquant._graph.kinds.tensors import as_signed
from jaxquant._graph.target import DEFAULT_TARGET, TARGETS, Target


def typed_graph(graph: NodeGraph, choices: Choices, target: str = DEFAULT_TARGET) -> NodeGraph:
    """Returns a graph with a TypedNode for each layer of the model."""
    graph, record = with_adjustments(graph, choices), TARGETS[target]
    graph = insert_casts(assign_types(*with_smoothing(graph, choices)))
    for node in graph.nodes:
        if node.is_silu and (node.in_float or record.splits_silu):
            node.kind, node.options, node.constants = "silu", {}, None
        if node.choice.is_dynamic and record.has_dynamic_range:
            _make_dynamic(node, record)
    return graph if record.takes_uint8 else _with_signed_pixels(graph)


def _make_dynamic(node: TypedNode, target: Target) -> None:
    """Lets a product quantize its input. A dense layer does so by rows, which is finer."""
    if node.kind == "conv" and is_pointwise(node.weights_shape, node.options):
        node.kind, node.constants = "dense", functools.partial(_as_matrix, node.constants)
        node.options = {"activation": node.options["activation"], "flattens": False}
    node.options = node.options | {
        "dynamic": target.dynamic_rows if node.kind == "dense" else "asymmetric"
    }


def _as_matrix(constants: Any, read: Read) -> dict[str, Any]:
    own = constants(read)
    return own | {"w": own["w"][0, 0]}


def _with_signed_pixels(graph: NodeGraph) -> NodeGraph:
    """Returns the graph with a cast to int8 right after each uint8 input."""
    nodes, read, names = [], dict[Node, TypedNode](), {node.name for node in graph.nodes}
    for node in graph.nodes:
        nodes.append(x := dataclasses.replace(node, inputs=[read[y] for y in node.inputs]))
        if x.pixels is not None and not x.pixels.qtype.signed:
            name, params = derived_name(x, "signed", names), as_signed(x.pixels)
            nodes.append(
                TypedNode("requantize", [x], x.shape, {}, name=name, type=x.type, pixels=params)
            )
        read[node] = nodes[-1]
    return graph.with_nodes(sorted(nodes, key=lambda node: node.kind != "input"), read)
