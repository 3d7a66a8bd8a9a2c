"""This module runs the patterns on a traced function, and names and orders the nodes they make."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.tree_util import DictKey

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.match.builder import Nodes, Patterns, plain_layout, shape_in
from jaxquant._convert.match.float_nodes import fill_float_nodes, mark_ids
from jaxquant._convert.match.patterns import PATTERNS, apply_patterns
from jaxquant._convert.match.patterns.plain import place_plain
from jaxquant._convert.nodes import Node, ancestors
from jaxquant._graph.names import unique_names
from jaxquant._graph.signature import INPUT
from jaxquant._recipe.options import Options
from jaxquant._tracing.examples import Example
from jaxquant._tracing.functions import Program, path_name
from jaxquant._tracing.program import Equation, Var


def match(example: Example, x: Any, options: Options, patterns: Patterns = PATTERNS) -> NodeGraph:
    """Returns the graph of a function. Unmatched equations become nodes of the kind "float"."""
    program, nodes = example.program, Nodes(options, patterns, place_plain)
    for var, (path, _) in zip(program.inputs, jax.tree.leaves_with_path(x), strict=True):
        layout = plain_layout(range(len(var.shape)))[example.is_batched :]
        node = nodes.add("input", [], shape_in(layout, var))
        node.name = path_name((DictKey(INPUT), *path))
        patterns.place_input(nodes, var, node, layout)
    for var in example.noise:
        _add_noise(nodes, var)
    scans = enumerate(scans_of(program).items())
    nodes.kept_whole = {scan: name for index, (name, scan) in scans if index in options.float_scans}
    nodes.boxed = program.boxed
    apply_patterns(nodes, program.eqns)
    outputs = [
        nodes.arrange(var, plain_layout(range(len(var.shape)))[keeps_axis:])
        for var, keeps_axis in zip(program.results, example.keeps_axis, strict=True)
    ]
    fill_float_nodes(nodes)
    needed = ancestors(outputs)
    unordered = [node for node in nodes.all if node in needed or node.kind == "input"]
    _name(unordered)
    ordered = _topological_order(unordered)
    mark_ids(ordered, nodes.as_integers)
    return NodeGraph(
        ordered, outputs, options, program.weights, program.structure, example.is_batched
    )


def scans_of(program: Program) -> dict[str, Equation]:
    """Returns the scans that depend on the input, by the names that an override gives them."""
    scans = (eqn for eqn in program.eqns if eqn.name == "scan" and eqn.varying)
    return {f"scan_{index}": scan for index, scan in enumerate(scans)}


def _add_noise(nodes: Nodes, var: Var) -> None:
    node = nodes.give_float(var, "constant")
    node.name, node.numbered_as, node.has_scale, node.dtype = "noise_#", None, False, var.dtype
    node.constants = lambda read: {"values": read(var).reshape(-1, *node.shape[1:])}


def _name(nodes: Sequence[Node]) -> None:
    """Gives each node its name, which is a stored format, since it is a key of the scales.

    A float node also uses up a number of the kind that its first equation would have had. So the
    other layers of that kind keep their numbers.
    """
    numbered = [node for node in nodes if node.numbered_as is not None]
    templates = (node.numbered_as or node.name or f"{node.kind}_#" for node in numbered)
    for node, name in zip(numbered, unique_names(templates), strict=True):
        node.numbered_as = name
        node.name = node.name if node.kind in ("float", "result") else name
    taken = {node.name for node in nodes}
    for node in nodes:
        if node.name != node.numbered_as and node.name.endswith("#"):
            names = (f"{node.name[:-1]}{number}" for number in itertools.count())
            node.name = next(name for name in names if name not in taken)
            taken.add(node.name)


def _topological_order(nodes: Sequence[Node]) -> list[Node]:
    ordered: dict[Node, None] = {}
    pending = list(reversed(nodes))
    while pending:
        if missing := [source for source in pending[-1].inputs if source not in ordered]:
            pending += reversed(missing)
        else:
            ordered.setdefault(pending.pop())
    return list(ordered)


def refuse_floats(nodes: Sequence[Node], reason: str = "") -> None:
    if nodes:
        raise ValueError(
            f"with strict=True every operation of fn must have an integer layer, but these would "
            f"run in float: {', '.join(node.name for node in nodes)}{reason}"
        )


def unmatched(graph: NodeGraph) -> list[Node]:
    """Returns the float nodes that no pattern made."""
    return [node for node in graph.nodes if node.kind == "float" and not node.keeps_params]
