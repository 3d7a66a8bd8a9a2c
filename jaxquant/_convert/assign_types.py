"""The second pass, which gives each tensor its type, and each node its integer or float form.

A tensor holds codes only if an integer layer reads it or gives it. One that is read both ways holds
floats, and the next pass quantizes it for the integer layers.
"""

import collections
import itertools
from collections.abc import Iterable

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.nodes import Node
from jaxquant._convert.scales import Choices
from jaxquant._convert.state import states_of
from jaxquant._convert.typed import Holds, TensorType, TypedNode
from jaxquant._graph.loops import carries_of

_SOURCES = ("input", "constant")
_ARG_MAX_MIN = ("argmax", "argmin")  # These take floats as well as codes.


def assign_types(graph: NodeGraph, choices: Choices) -> NodeGraph:
    """Returns the graph with a TypedNode for each node. It does not have its casts yet."""
    in_float, as_floats = _float_needs(graph, choices, ())
    # State that is held as floats is not rounded on its way back.
    if float_states := [graph.outputs[x.result] for x in states_of(graph) if x.input in as_floats]:
        in_float, as_floats = _float_needs(graph, choices, float_states)
    typed: dict[Node, TypedNode] = {}
    collects = collections.defaultdict[Node, list[Node]](list)
    for node in graph.nodes:
        if node.kind == "collect":
            collects[node.inputs[1]].append(node)

    def passes_floats(node: Node) -> bool:
        """Returns whether the node only hands floats on from its input to a reader of floats."""
        return node.keeps_params and node in as_floats and not typed[node.inputs[0]].gives_codes

    def works_on_floats(node: Node) -> bool:
        """Returns whether the node keeps its own kind of layer, but reads and gives floats."""
        if node.record.keeps_params:
            return node in in_float or passes_floats(node)
        has_form = node.record.has_float_form or node.is_silu or node.kind == "carry"
        return node.is_plain or (has_form and node in in_float)

    def inputs_of(node: Node) -> list[tuple[Node, Holds | None]]:
        """Returns each input of the node with what it must hold, or None if anything will do."""
        if node.kind == "loop":
            pairs = (((x, None), (after, typed[x].type.holds)) for x, after in carries_of(node))
            return [*itertools.chain(*pairs), *(inputs_of(x)[0] for x in collects[node])]
        takes_any = node in in_float or node.kind in _ARG_MAX_MIN or passes_floats(node)
        holds: Holds | None = "floats" if works_on_floats(node) else None if takes_any else "codes"
        others = node.inputs[len(node.operands) :]
        return [
            *((x, holds) for x in node.operands),
            *((x, "floats" if node.mask else None) for x in others),
        ]

    def type_of(node: Node) -> TensorType:
        if not node.is_real:
            return TensorType("indices")
        is_source = node.kind in _SOURCES and node.pixels is None
        has_sums = node.record.has_weights and as_floats.get(node, False)
        has_floats = node in in_float or passes_floats(node) or is_source or has_sums
        is_wanted = node in as_floats or node.kind == "result"
        holds: Holds = "floats" if works_on_floats(node) or (has_floats and is_wanted) else "codes"
        if params := node.pixels or choices[node.name].result:
            return TensorType(holds, 8 * params.qtype.dtype.itemsize)
        follows_input = node.keeps_params or node.record.fixed_range
        return TensorType(holds, typed[node.inputs[0]].type.bits if follows_input else 0)

    for node in graph.nodes:
        inputs = inputs_of(node)
        typed[node] = TypedNode(
            **vars(node) | {"inputs": [typed[x] for x, _ in inputs]},
            type=type_of(node),
            choice=choices[node.name],
            in_float=node in in_float and not (node.record.keeps_params or node.kind == "carry"),
            takes=[holds for _, holds in inputs],
        )
    return graph.with_nodes(typed.values(), typed)


def last_nodes(graph: NodeGraph) -> set[Node]:
    """Returns the nodes that compute the results, and those that then rearrange or join them."""
    found = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in found and (node.keeps_params or node.kind == "concatenate"):
            found.update(node.operands)
    return found


def _float_needs(
    graph: NodeGraph, choices: Choices, float_states: Iterable[Node]
) -> tuple[set[Node], dict[Node, bool]]:
    """Returns the nodes that compute in float, and those whose floats a later node reads.

    Each of the latter maps to True if it must give floats. It maps to False if it may give codes
    instead, which a cast then dequantizes.
    """
    unrounded = last_nodes(graph) if graph.options.float_outputs else set()
    in_float, as_floats = set(), dict.fromkeys(float_states, False)
    for node in reversed(graph.nodes):
        is_unrounded_source = node.kind in _SOURCES and (node.holds_ids or not node.has_scale)
        is_unrounded_source |= choices[node.name].takes_floats
        if node in unrounded or node.precedes_dropout or is_unrounded_source:
            as_floats[node] = True
            stays = node.keeps_params or node.record.has_weights or node.kind in _SOURCES
            if node.is_real and not (stays or node.is_plain):
                in_float.add(node)
        if node.kind in ("float", "result") or choices[node.name].in_float:
            in_float.add(node)
        reads_floats = node in (as_floats if node.keeps_params and not node.holds_ids else in_float)
        read = (
            [*node.operands] if reads_floats or node.is_plain or node.kind in _ARG_MAX_MIN else []
        )
        if node.kind == "loop":
            read = [after for carry, after in carries_of(node) if choices[carry.name].in_float]
        for source in filter(None, [*read, node.mask]):
            as_floats.setdefault(source, False)
    return in_float, as_floats
