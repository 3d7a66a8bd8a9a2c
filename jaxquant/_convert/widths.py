"""Joins layers whose codes have different types. Each computes in the width of its result."""

import dataclasses

from jaxquant._convert.nodes import Node
from jaxquant._convert.plan import Plan
from jaxquant._convert.rounding import helper
from jaxquant._convert.scales import NARROW, Scales, quantization_of
from jaxquant._graph.kind import Quantization
from jaxquant._graph.kinds.tensors import as_signed


def with_signed_pixels(plan: Plan) -> Plan:
    """Turns inputs of uint8 to int8 at once, for a runtime that has no other operator for them."""
    nodes: list[Node] = []
    read: dict[Node, Node] = {}
    for node in plan.nodes:
        nodes.append(dataclasses.replace(node, inputs=[read[x] for x in node.inputs]))
        if node.pixels is not None and not node.pixels.qtype.signed:
            nodes.append(
                helper("requantize", nodes[-1], f"{node.name}/signed", {n.name for n in plan.nodes})
            )
            nodes[-1].pixels = as_signed(node.pixels)
        read[node] = nodes[-1]
    nodes.sort(key=lambda node: node.kind != "input")
    return plan._replace(nodes=nodes, outputs=[read[y] for y in plan.outputs])


def with_widths(plan: Plan, scales: Scales) -> Plan:
    """Puts a `requantize` node before each input whose width its reader does not take."""
    if all(params.qtype.bits <= 8 for params in scales.values()):
        return plan
    names = {node.name for node in plan.nodes}
    nodes: dict[str, Node] = {}
    params: dict[str, Quantization] = {}

    def add(node: Node) -> Node:
        nodes[node.name], params[node.name] = node, quantization_of(node, params, scales)
        return node

    def in_width(x: Node, rule: str, is_wide: bool) -> Node:
        if not x.gives_codes or rule == "any" or (params[x.name].result.qtype.bits > 8) == is_wide:
            return x
        if is_wide and rule == "at most":
            return x
        made = helper("requantize", x, x.name + ("/wide" if is_wide else NARROW), names)
        made.has_scale = made.name in scales
        return nodes.get(made.name) or add(made)

    for node in plan.nodes:
        inputs = [nodes[source.name] for source in node.inputs]
        if node.gives_codes and not node.runs_in_float:
            rules, result = node.record.input_widths, quantization_of(node, params, scales).result
            inputs = [
                in_width(x, rules[min(index, len(rules) - 1)], result.qtype.bits > 8)
                for index, x in enumerate(inputs)
            ]
        add(dataclasses.replace(node, inputs=inputs))
    return plan._replace(nodes=list(nodes.values()), outputs=[nodes[y.name] for y in plan.outputs])
