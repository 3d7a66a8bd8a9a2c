"""Makes nodes of the steps that no pattern took, with each step and each weight in them once."""

import collections
from collections.abc import Iterable, Sequence

from jaxquant._convert.float_steps import compute_in_float
from jaxquant._convert.nodes import Node, ancestors, before_products
from jaxquant._convert.placing import Nodes, Place
from jaxquant._tracing.noise import NOISY_STEPS
from jaxquant._tracing.primitives import (
    COMPARISONS,
    ELEMENTWISE,
    REDUCTIONS,
    is_reshape,
    long_axes,
    unbroadcast,
)
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Step, Var, steps_to
from jaxquant._tracing.routine import operands_of

# A smaller constant is copied into each node that reads it, which keeps the list of layers short.
_MIN_SHARED_SIZE = 64
_MOVES = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}
_HELPERS = {*_MOVES, *ELEMENTWISE, *REDUCTIONS, "concatenate", "slice", "reduce_and", "reduce_or"}


def fill_float_nodes(nodes: Nodes) -> None:
    groups = _groups(nodes)
    constants = {
        last: list(dict.fromkeys(_stored(v) for v in operands_of(steps) if not v.varies))
        for last, steps in groups.items()
    }
    readers = collections.Counter(var for listed in constants.values() for var in listed)
    shared = {
        var: _shared_constant(nodes, var)
        for var, count in readers.items()
        if count > 1 and var.size >= _MIN_SHARED_SIZE
    }
    grouped = {step for steps in groups.values() for step in steps}
    for last, steps in groups.items():
        results = [v for v in last.outputs if v in nodes.in_float or grouped.intersection(v.users)]
        first, *further = held = [_node_of(nodes, var) for var in results]
        places = {var: nodes.locate(var) for var in operands_of(steps) if var.varies}
        sources: dict[Var, Place | Node] = {**places}
        sources |= {var: shared[var] for var in constants[last] if var in shared}
        own = [var for var in constants[last] if var not in shared]
        arranged = [(v, long_axes(v), n.shape) for v, n in zip(results, held, strict=True)]
        compute_in_float(first, sources, own, arranged)
        for index, node in enumerate(further, 1):
            node.kind, node.inputs, node.options = "result", [first], {"index": index}
        for node in held:
            node.name, node.dropout = f"{_name(steps, nodes)}_#", _final_dropout(last, steps)
        for var in _taken_as_integers(steps):
            read = operands_of(steps_to([var], places.__contains__)) or [var]
            nodes.as_integers |= {places[source].node for source in read if source in places}


def _groups(nodes: Nodes) -> dict[Step, list[Step]]:
    """The steps of each node, by its last. A value that two nodes read gets a node of its own."""

    def is_given(var: Var) -> bool:
        return not var.varies or (nodes.is_placed(var) and var not in nodes.in_float)

    steps = steps_to(nodes.in_float, is_given)
    owners: dict[Step | None, set[Step]] = {}
    for step in reversed(steps):
        readers = set().union(*(owners.get(user, ()) for v in step.outputs for user in v.users))
        is_located = any(var in nodes.in_float for var in step.outputs)
        owners[step] = {step} if is_located or (len(readers) > 1 and _is_kept(step)) else readers
    groups: dict[Step, list[Step]] = {step: [] for step in steps if step in owners[step]}
    for step in steps:
        for owner in owners[step]:
            groups[owner].append(step)
    return groups


def _is_kept(step: Step) -> bool:
    """Whether its results can be tensors, and cost more to make again than to keep."""
    return step.name not in _MOVES and all(var.size and not var.is_key for var in step.outputs)


def _stored(constant: Var) -> Var:
    """The constant before it is broadcast or reshaped, which a node does for itself."""
    while (step := constant.source) is not None and step.inputs[:1]:
        is_view = step.name == "broadcast_in_dim" or is_reshape(step)
        if not is_view or len(step.inputs) > 1 or step.inputs[0].dtype != constant.dtype:
            break
        constant = step.inputs[0]
    return constant


def _shared_constant(nodes: Nodes, var: Var) -> Node:
    node = nodes.add("constant", [], var.shape)
    node.name, node.first_name, node.has_scale, node.dtype = "shared_#", None, False, var.dtype
    node.constants = lambda read: {"values": read(var)}
    return node


def _node_of(nodes: Nodes, var: Var) -> Node:
    if var in nodes.in_float:
        return nodes.in_float[var]
    node = nodes.give_float(var)
    node.first_name, node.has_scale = None, False
    return node


def _final_dropout(last: Step | None, steps: Sequence[Step]) -> Step | None:
    while last in steps and last is not None and last.name in _MOVES:
        last = last.inputs[0].source
    return last if last in steps and last is not None and last.name in NOISY_STEPS else None


def _name(steps: Sequence[Step], nodes: Nodes) -> str:
    """What the steps are, by the one that says most about them."""
    steps = [step for step in steps if step.name not in NOISY_STEPS and not is_reshape(step)]
    for step in steps:
        if step.name in ("gather", "dynamic_slice") and not step.inputs[0].varies:
            return "embedding"
        if step.name not in _HELPERS:
            return step.name
    names = [step.name for step in steps]
    if "reduce_sum" in names and {"sqrt", "rsqrt"}.intersection(names):
        return "normalization"
    if {"reduce_sum", "exp"}.issubset(names):
        return "log_softmax" if "log" in names else "softmax"
    if "normalization" in map(nodes.reasons.get, steps):
        return "normalization"
    for telling in (REDUCTIONS, {"select_n"}, _HELPERS - _MOVES - COMPARISONS, COMPARISONS, _MOVES):
        if name := next((name for name in names if name in telling), None):
            return {"select_n": "where", "convert_element_type": "cast"}.get(name, name)
    return "float"


def _taken_as_integers(steps: Iterable[Step]) -> Iterable[Var]:
    """The floats that are cast to integers, or compared with other numbers than 0 for equality."""
    for step in steps:
        constants = [unbroadcast(var) for var in step.inputs if not var.varies]
        is_lookup = step.name in ("eq", "ne") and any(known_number(v) != 0 for v in constants)
        is_cast = step.name == "convert_element_type" and step.output.dtype.kind in "iu"
        if is_lookup or is_cast:
            yield from (var for var in step.varying if var.is_float)


def mark_exact(nodes: Sequence[Node], as_integers: set[Node]) -> None:
    """Keeps ids that come as floats from being rounded, on their way from the input.

    Their neighbours in a tensor then get a range of their own, once a slice has parted the two.
    """
    preparing = before_products(nodes)
    exact = ancestors(as_integers & preparing)
    for node in nodes:
        is_moved = node.record.keeps_params and node.inputs[0].is_exact
        node.is_exact = node.is_real and node.pixels is None and (node in exact or is_moved)
