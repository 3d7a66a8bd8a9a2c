"""Decides which tensors are rounded to codes: only those that an integer layer reads or gives."""

import dataclasses
from collections.abc import Container

from jaxquant._convert.nodes import Node
from jaxquant._convert.plan import Plan
from jaxquant._convert.scales import FLOAT_OUTPUTS, Scales, float_key, keys_of
from jaxquant._graph.loops import carries_of
from jaxquant._graph.names import unused_name

_SOURCES = ("input", "constant")
_PLACES = ("argmax", "argmin")  # which take floats as well as codes


def helper(kind: str, source: Node, name: str, taken: Container[str]) -> Node:
    """A node that only brings its source into the form that a reader needs."""
    node = Node(kind, [source], source.shape, {}, name=unused_name(name, taken), has_scale=False)
    node.gives_codes = kind != "dequantize"
    return node


def with_rounding(plan: Plan, scales: Scales) -> Plan:
    """Sets each node's `runs_in_float` and `gives_codes`.

    A tensor that is read both ways stays in float, and a `quantize` node follows it.
    """
    rounding = _Rounding(plan, scales)
    for node in plan.nodes:
        rounding.add(node)
    keeps_floats = FLOAT_OUTPUTS in scales
    outputs = [rounding.copies[y] if keeps_floats else rounding.codes_of(y) for y in plan.outputs]
    return plan._replace(nodes=list(rounding.nodes.values()), outputs=outputs)


class _Rounding:
    def __init__(self, plan: Plan, scales: Scales) -> None:
        self._in_float, self._as_floats = _needs(plan, scales)
        self._plan, self._names = plan, {node.name for node in plan.nodes}
        self.nodes: dict[str, Node] = {}
        self.copies: dict[Node, Node] = {}

    def _helper(self, kind: str, source: Node, name: str) -> Node:
        made = helper(kind, source, name, self._names)
        return self.nodes.setdefault(made.name, made)

    def codes_of(self, node: Node) -> Node:
        if (copy := self.copies[node]).gives_codes or not node.is_real:
            return copy
        return self._helper("quantize", copy, f"{node.name}/codes")

    def _floats_of(self, node: Node) -> Node:
        copy = self.copies[node]
        return self._helper("dequantize", copy, f"{node.name}/floats") if copy.gives_codes else copy

    def _holds_floats(self, node: Node) -> bool:
        """Whether it stays a layer of its own kind, but one that reads and gives floats."""
        if node.record.keeps_params:
            return node in self._in_float or self._passes_floats(node)
        return node.is_plain or (node.kind == "carry" and node in self._in_float)

    def _inputs(self, node: Node) -> list[Node]:
        if node.kind == "loop":
            return self._inputs_of_loop(node)
        if self._holds_floats(node):
            operands = list(map(self._floats_of, node.operands))
        elif node in self._in_float or node.kind in _PLACES or self._passes_floats(node):
            operands = [self.copies[x] for x in node.operands]
        else:
            operands = list(map(self.codes_of, node.operands))
        others = node.inputs[len(operands) :]
        return operands + [self._floats_of(x) if node.mask else self.copies[x] for x in others]

    def _passes_floats(self, node: Node) -> bool:
        return (
            node.keeps_params
            and node in self._as_floats
            and not self.copies[node.inputs[0]].gives_codes
        )

    def _inputs_of_loop(self, loop: Node) -> list[Node]:
        """What replaces a carry must have its form and its parameters."""
        inputs = []
        for carry, after in carries_of(loop):
            if self.copies[carry].gives_codes:
                successor = self._helper("requantize", self.codes_of(after), f"{carry.name}/next")
                successor.has_params_of = carry.name
            else:
                successor = self._floats_of(after)
            inputs += [self.copies[carry], successor]
        readers = (
            node for node in self._plan.nodes if node.kind == "collect" and node.inputs[1] is loop
        )
        collected = [
            self._floats_of(x.inputs[0]) if self._holds_floats(x) else self.codes_of(x.inputs[0])
            for x in readers
        ]
        return inputs + collected

    def add(self, node: Node) -> None:
        holds_floats = self._holds_floats(node)
        is_wanted = node in self._as_floats or node.kind == "result"
        reads_floats = node in self._in_float or self._passes_floats(node)
        sums_suffice = node.record.has_weights and self._as_floats.get(node, False)
        is_source = node.kind in _SOURCES and node.pixels is None
        gives_floats = holds_floats or (is_wanted and (reads_floats or is_source or sums_suffice))
        self.nodes[node.name] = self.copies[node] = dataclasses.replace(
            node,
            inputs=self._inputs(node),
            runs_in_float=node in self._in_float and not holds_floats,
            gives_codes=node.is_real and not gives_floats,
        )


def last_nodes(plan: Plan) -> set[Node]:
    """Those that compute the results, and those that only move or join them after that."""
    found = set(plan.outputs)
    for node in reversed(plan.nodes):
        if node in found and (node.keeps_params or node.kind == "concatenate"):
            found.update(node.operands)
    return found


def _needs(plan: Plan, scales: Scales) -> tuple[set[Node], dict[Node, bool]]:
    """The nodes that run in float, and those whose floats are read: True where they must be had."""
    unrounded = last_nodes(plan) if FLOAT_OUTPUTS in scales else set()
    in_float, as_floats = set(), dict[Node, bool]()
    for node in reversed(plan.nodes):
        is_unrounded_source = node.kind in _SOURCES and (node.is_exact or not node.has_scale)
        if node in unrounded or node.is_unrounded or is_unrounded_source:
            as_floats[node] = True
            stays = node.keeps_params or node.record.has_weights or node.kind in _SOURCES
            if node.is_real and not (stays or node.is_plain):
                in_float.add(node)
        if node.kind in ("float", "result") or float_key(node) in keys_of(node, scales):
            in_float.add(node)
        reads_floats = node in (as_floats if node.keeps_params and not node.is_exact else in_float)
        read = [*node.operands] if reads_floats or node.is_plain or node.kind in _PLACES else []
        if node.kind == "loop":
            read = [after for carry, after in carries_of(node) if float_key(carry) in scales]
        for source in filter(None, [*read, node.mask]):
            as_floats.setdefault(source, False)
    return in_float, as_floats
