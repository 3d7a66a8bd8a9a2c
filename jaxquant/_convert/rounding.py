"""Decides which tensors are rounded to codes: only those that an integer layer reads or gives."""

import dataclasses

from jaxquant._convert.nodes import Node
from jaxquant._convert.plan import Plan
from jaxquant._convert.scales import FLOAT_OUTPUTS, Scales, float_key, keys_of
from jaxquant._graph.names import unused_name

_SOURCES = ("input", "constant")


def with_rounding(plan: Plan, scales: Scales) -> Plan:
    """Sets each node's `runs_in_float` and `gives_codes`.

    A tensor that is read both ways stays in float, and a `quantize` node follows it.
    """
    in_float, as_floats = _needs(plan, scales)
    nodes: list[Node] = []
    copies: dict[Node, Node] = {}
    rounded: dict[Node, Node] = {}
    names = {node.name for node in plan.nodes}

    def codes_of(node: Node) -> Node:
        if (copy := copies[node]).gives_codes or not node.is_real:
            return copy
        if node not in rounded:
            name = unused_name(f"{node.name}/codes", names)
            nodes.append(Node("quantize", [copy], node.shape, {}, name=name, has_scale=False))
            rounded[node], nodes[-1].gives_codes = nodes[-1], True
        return rounded[node]

    for node in plan.nodes:
        is_wanted = node in as_floats or node.kind == "result"
        moves_floats = node.keeps_params and is_wanted and not copies[node.inputs[0]].gives_codes
        reads_floats = node in in_float or moves_floats
        sums_suffice = node.record.has_weights and as_floats.get(node, False)
        gives_floats = is_wanted and (reads_floats or node.kind in _SOURCES or sums_suffice)
        copies[node] = dataclasses.replace(
            node,
            inputs=[copies[x] if reads_floats else codes_of(x) for x in node.inputs],
            runs_in_float=node in in_float,
            gives_codes=node.is_real and not gives_floats,
        )
        nodes.append(copies[node])
    outputs = [copies[y] if FLOAT_OUTPUTS in scales else codes_of(y) for y in plan.outputs]
    return plan._replace(nodes=nodes, outputs=outputs)


def last_nodes(plan: Plan) -> set[Node]:
    """Those that compute the results, and those that only move or join them after that."""
    found = set(plan.outputs)
    for node in reversed(plan.nodes):
        if node in found and (node.keeps_params or node.kind == "concatenate"):
            found.update(node.inputs)
    return found


def _needs(plan: Plan, scales: Scales) -> tuple[set[Node], dict[Node, bool]]:
    """The nodes that run in float, and those whose floats are read: True where they must be had."""
    unrounded = last_nodes(plan) if FLOAT_OUTPUTS in scales else set()
    in_float, as_floats = set(), dict[Node, bool]()
    for node in reversed(plan.nodes):
        if node in unrounded or node.is_unrounded or (node.kind in _SOURCES and not node.has_scale):
            as_floats[node] = True
            if not (node.keeps_params or node.record.has_weights or node.kind in _SOURCES):
                in_float.add(node)
        if node.kind in ("float", "result") or float_key(node) in keys_of(node, scales):
            in_float.add(node)
        if node in (as_floats if node.keeps_params and not node.is_exact else in_float):
            for source in node.inputs:
                as_floats.setdefault(source, False)
    return in_float, as_floats
