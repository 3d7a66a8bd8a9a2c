"""This module makes float nodes of unmatched equations, without repeating equations or weights."""

import collections
from collections.abc import Iterable, Sequence

from jaxquant._convert.match.as_written import compute_in_float
from jaxquant._convert.match.builder import Nodes, Place
from jaxquant._convert.nodes import Node, ancestors, before_products
from jaxquant._tracing.noise import NOISY_PRIMITIVES
from jaxquant._tracing.primitives import (
    CAST,
    COMPARISONS,
    ELEMENTWISE,
    REDUCTIONS,
    RESHAPES,
    is_reshape,
    long_axes,
    unbroadcast,
)
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Equation, Var, equations_to, lines_of
from jaxquant._tracing.routine import operands_of

# A smaller constant is copied into each node that reads it, which keeps the list of layers short.
_MIN_SHARED_SIZE = 64
_REARRANGING = {*RESHAPES, CAST, "transpose"}
_GENERIC = _REARRANGING | ELEMENTWISE | REDUCTIONS
_GENERIC |= {"concatenate", "slice", "reduce_and", "reduce_or"}


def fill_float_nodes(nodes: Nodes) -> None:
    """Gives each float node its equations, inputs, constants and name."""
    groups = _groups(nodes)
    constants = {
        last: list(dict.fromkeys(_before_views(v) for v in operands_of(eqns) if not v.varies))
        for last, eqns in groups.items()
    }
    readers = collections.Counter(var for listed in constants.values() for var in listed)
    shared = {
        var: _shared_constant(nodes, var)
        for var, count in readers.items()
        if count > 1 and var.size >= _MIN_SHARED_SIZE
    }
    grouped = {eqn for eqns in groups.values() for eqn in eqns}
    for last, eqns in groups.items():
        results = [v for v in last.outputs if v in nodes.in_float or grouped.intersection(v.users)]
        first, *others = result_nodes = [_node_of(nodes, var) for var in results]
        places = {var: nodes.locate(var) for var in operands_of(eqns) if var.varies}
        sources: dict[Var, Place | Node] = {**places}
        sources |= {var: shared[var] for var in constants[last] if var in shared}
        own = [var for var in constants[last] if var not in shared]
        layouts = [(v, long_axes(v), n.shape) for v, n in zip(results, result_nodes, strict=True)]
        compute_in_float(first, sources, own, layouts)
        for index, node in enumerate(others, 1):
            node.kind, node.inputs, node.options = "result", [first], {"index": index}
        for node in result_nodes:
            node.name, node.dropout = f"{_name(eqns, nodes)}_#", _final_dropout(last, eqns)
        first.lines = lines_of(eqns)
        first.name = next(filter(None, map(nodes.kept_whole.get, eqns)), first.name)
        for var in _used_as_integers(eqns):
            operands = operands_of(equations_to([var], places.__contains__)) or [var]
            nodes.as_integers |= {places[source].node for source in operands if source in places}


def _groups(nodes: Nodes) -> dict[Equation, list[Equation]]:
    """Returns the equations of each float node, by the node's last equation.

    A value that two nodes read gets a node of its own, unless it is cheap to compute twice.
    """

    def is_given(var: Var) -> bool:
        return not var.varies or (nodes.is_placed(var) and var not in nodes.in_float)

    eqns = equations_to(nodes.in_float, is_given)
    owners: dict[Equation | None, set[Equation]] = {}
    for eqn in reversed(eqns):
        readers = set().union(*(owners.get(user, ()) for v in eqn.outputs for user in v.users))
        is_located = any(var in nodes.in_float for var in eqn.outputs)
        owners[eqn] = {eqn} if is_located or (len(readers) > 1 and _is_costly(eqn)) else readers
    groups: dict[Equation, list[Equation]] = {eqn: [] for eqn in eqns if eqn in owners[eqn]}
    for eqn in eqns:
        for owner in owners[eqn]:
            groups[owner].append(eqn)
    return groups


def _is_costly(eqn: Equation) -> bool:
    """Returns whether its results can be tensors, and cost more to recompute than to keep."""
    return eqn.name not in _REARRANGING and all(var.size and not var.is_key for var in eqn.outputs)


def _before_views(constant: Var) -> Var:
    """Returns the constant before any broadcast or reshape, which each node does for itself."""
    while (eqn := constant.source) is not None and eqn.inputs[:1]:
        is_view = eqn.name == "broadcast_in_dim" or is_reshape(eqn)
        if not is_view or len(eqn.inputs) > 1 or eqn.inputs[0].dtype != constant.dtype:
            break
        constant = eqn.inputs[0]
    return constant


def _shared_constant(nodes: Nodes, var: Var) -> Node:
    node = nodes.add("constant", [], var.shape)
    node.name, node.numbered_as, node.has_scale, node.dtype = "shared_#", None, False, var.dtype
    node.constants = lambda read: {"values": read(var)}
    return node


def _node_of(nodes: Nodes, var: Var) -> Node:
    if var in nodes.in_float:
        return nodes.in_float[var]
    node = nodes.give_float(var)
    node.numbered_as, node.has_scale = None, False
    return node


def _final_dropout(last: Equation | None, eqns: Sequence[Equation]) -> Equation | None:
    """Returns the dropout or added noise that `eqns` end in, ignoring rearrangements and casts."""
    while last in eqns and last is not None and last.name in _REARRANGING:
        last = last.inputs[0].source
    return last if last in eqns and last is not None and last.name in NOISY_PRIMITIVES else None


def _name(eqns: Sequence[Equation], nodes: Nodes) -> str:
    """Returns a name for a float node, from the most characteristic of its equations."""
    eqns = [eqn for eqn in eqns if eqn.name not in NOISY_PRIMITIVES and not is_reshape(eqn)]
    for eqn in eqns:
        if eqn.name in ("gather", "dynamic_slice") and not eqn.inputs[0].varies:
            return "embedding"
        if eqn.name not in _GENERIC:
            return eqn.name
    names = [eqn.name for eqn in eqns]
    if "reduce_sum" in names and {"sqrt", "rsqrt"}.intersection(names):
        return "normalization"
    if {"reduce_sum", "exp"}.issubset(names):
        return "log_softmax" if "log" in names else "softmax"
    if "normalization" in map(nodes.reasons.get, eqns):
        return "normalization"
    computing = _GENERIC - _REARRANGING - COMPARISONS
    for family in REDUCTIONS, {"select_n"}, computing, COMPARISONS, _REARRANGING:
        if name := next((name for name in names if name in family), None):
            return {"select_n": "where", "convert_element_type": "cast"}.get(name, name)
    return "float"


def _used_as_integers(eqns: Iterable[Equation]) -> Iterable[Var]:
    """Yields the floats that are cast to integers, or tested for equality to a nonzero constant."""
    for eqn in eqns:
        constants = [unbroadcast(var) for var in eqn.inputs if not var.varies]
        is_lookup = eqn.name in ("eq", "ne") and any(known_number(v) != 0 for v in constants)
        is_cast = eqn.name == "convert_element_type" and eqn.output.dtype.kind in "iu"
        if is_lookup or is_cast:
            yield from (var for var in eqn.varying if var.is_float)


def mark_ids(nodes: Sequence[Node], as_integers: set[Node]) -> None:
    """Marks the nodes that carry float ids from an input, so that the ids are not rounded.

    The other values in such a tensor get a range of their own once a slice has separated them.
    """
    preparing = before_products(nodes)
    exact = ancestors(as_integers & preparing)
    for node in nodes:
        copies_ids = node.record.keeps_params and node.inputs[0].holds_ids
        node.holds_ids = node.is_real and node.pixels is None and (node in exact or copies_ids)
