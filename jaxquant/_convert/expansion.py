"""Expands a layer of the kind "float" into layers that each have an operator on devices.

Its function is converted once more, with every node in float. An equation that no pattern claims
then becomes a plain layer, or is spelled with other primitives first.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant._convert.lower import lower
from jaxquant._convert.match.builder import Layout, Nodes, Pattern, Patterns, plain_layout, stand_in
from jaxquant._convert.match.matching import match, unmatched
from jaxquant._convert.match.patterns import (
    FOR_FLOATS,
    activations,
    apply_patterns,
    embedding,
    has_reals,
    loops,
    normalization,
    padding,
    plain,
    products,
)
from jaxquant._convert.match.patterns.masks.applied import applied_mask
from jaxquant._convert.match.spelling import flat_indices, spelling_of, with_fill
from jaxquant._convert.nodes import Node
from jaxquant._convert.passes import typed_graph
from jaxquant._convert.scales import Choice, is_in_float
from jaxquant._graph.layer import Layer
from jaxquant._graph.target import Target
from jaxquant._recipe.options import Options
from jaxquant._tracing.deriving import copy_of, jaxpr_of
from jaxquant._tracing.examples import Example
from jaxquant._tracing.functions import Call, trace
from jaxquant._tracing.primitives import long_axes
from jaxquant._tracing.program import Equation, Var, flatten

# These primitives become plain layers only here, and not in an ordinary conversion.
_OPERATIONS = {name: name for name in ("ceil", "cos", "exp", "sin")}
_OPERATIONS |= {"atan2": "arctan2", "pow": "power"}
# This maps an elementwise primitive to an operator that it needs and some target lacks, or to None
# if no operator computes it.
_NEEDS: dict[str, str | None] = dict.fromkeys(("digamma", "erf_inv", "lgamma"))
_NEEDS |= dict.fromkeys(("acos", "asin", "atan", "atan2"), "ATAN2") | {"cbrt": "POW", "pow": "POW"}


def has_operators(target: Target, primitives: Iterable[str]) -> bool:
    """Returns whether the target can compute these elementwise primitives in float."""
    needed = (_NEEDS[name] for name in primitives if name in _NEEDS)
    return all(name and not target.lacks_operator(name, "float32") for name in needed)


class NoOperator(ValueError):
    """Raised for an equation that no operator computes. Its argument names the primitive."""


def _plain(nodes: Nodes, eqn: Equation) -> bool:
    if plain.is_simple(eqn):
        return plain.place_plain(nodes, eqn.output, [eqn])
    if not all(var.is_float for var in eqn.inputs + eqn.outputs):
        return False
    x, order = eqn.inputs[0], long_axes(eqn.inputs[0])
    if eqn.name in _OPERATIONS:
        plain.add_elementwise(nodes, _OPERATIONS[eqn.name], eqn.inputs, eqn.output)
    elif eqn.name in ("logistic", "tanh"):
        kind, layout = "tanh" if eqn.name == "tanh" else "sigmoid", nodes.layout(x)
        nodes.give(eqn.output, layout, kind, [nodes.arrange(x, layout)])
    elif eqn.name == "reduce_prod":
        axes = tuple(i for i, axis in enumerate(order, 1) if axis in eqn.params["axes"])
        inputs = [nodes.arrange(x, plain_layout(order))]
        plain.add_plain(nodes, eqn.output, inputs, operation="prod", axis=axes)
    return nodes.is_placed(eqn.output)


def _rows(nodes: Nodes, var: Var) -> Node:
    """Returns a node with the rows of `var`, which are along its last axis."""
    return nodes.arrange(var, _row_layout(var))


def _row_layout(var: Var) -> Layout:
    last = len(var.shape) - 1
    return [*plain_layout(axis for axis in long_axes(var) if axis != last), (last,)]


def _add_picking(nodes: Nodes, result: Var, inputs: Sequence[Node], **options: Any) -> Node:
    node = nodes.give(result, _row_layout(result), "plain", inputs, **options)
    node.has_scale, node.is_plain, node.dtype = False, True, result.dtype
    return node


def _top_k(nodes: Nodes, eqn: Equation) -> bool:
    x = eqn.inputs[0]
    if eqn.name != "top_k" or x.dtype != np.float32 or eqn.outputs[0].shape[:-1] != x.shape[:-1]:
        return False
    (values, positions), rows = eqn.outputs, _rows(nodes, x)
    found = _add_picking(nodes, positions, [rows], operation="top_k", count=eqn.params["k"])
    _add_picking(nodes, values, [rows, found], operation="take")
    return True


def _gather(nodes: Nodes, eqn: Equation) -> bool:
    """Matches a gather at indices that vary, as a choice among all elements of an example."""
    if eqn.name != "gather" or not eqn.inputs[1].varies or eqn.inputs[0].dtype != np.float32:
        return False
    (x, indices), varies = eqn.inputs, eqn.inputs[0].varies
    positions = _apply(nodes, functools.partial(flat_indices, eqn), [indices])
    # A constant is repeated for each example, by adding zeros that vary.
    row = _apply(
        nodes,
        lambda x, at: x.ravel() if varies else x.ravel() + (0 * at[0]).astype(x.dtype),
        [x, positions],
    )
    picked = stand_in(positions.shape)
    _add_picking(nodes, picked, [_rows(nodes, row), _rows(nodes, positions)], operation="take")
    filled = _apply(nodes, functools.partial(with_fill, eqn), [picked, indices])
    nodes.place_alike(eqn.output, filled)
    return True


def _apply(nodes: Nodes, function: Callable[..., Any], operands: Sequence[Var]) -> Var:
    """Adds the nodes for a function of these values, and returns its result."""
    copies = list(map(copy_of, operands))
    for copy, var in zip(copies, operands, strict=True):
        if var.varies:
            nodes.place_alike(copy, var)
    eqns, (result,) = flatten(jaxpr_of(function, operands), copies)
    apply_patterns(nodes, eqns)
    return result


def _spelled(nodes: Nodes, eqn: Equation) -> bool:
    if (spelling := spelling_of(eqn)) is None:
        raise NoOperator(eqn.name)
    nodes.place_alike(eqn.output, _apply(nodes, spelling, eqn.inputs))
    return True


def _patterns(lacked_kinds: Collection[str], unrolls: bool) -> Patterns:
    named = functools.partial(
        activations.activation, accepts=lambda kind: kind not in ("table", *lacked_kinds)
    )
    left_out = applied_mask, normalization.other_normalization, padding.pad
    for_floats = [
        named if x is activations.activation else x for x in FOR_FLOATS if x not in left_out
    ]

    def candidates(nodes: Nodes, eqn: Equation, is_in_loop: bool) -> Sequence[Pattern]:
        scan = functools.partial(
            loops.scan, apply_patterns=apply_patterns, is_in_loop=is_in_loop or unrolls
        )
        own = [scan] if eqn.name == "scan" else for_floats if has_reals(eqn) else []
        return embedding.embedding, *own, products.matmul, _plain, _top_k, _gather, _spelled

    return Patterns(
        Nodes.place_input, lambda *_: None, candidates, lambda _: "", activations.TOLERANCE
    )


def expand(
    function: Callable[[Any, list[jax.Array]], Any],
    constants: Any,
    inputs: Sequence[Any],
    target: str,
    *,
    lacked_kinds: Collection[str],
    unrolls: bool,
) -> tuple[list[Layer], list[str]]:
    """Returns the layers that compute `function(constants, inputs)`, and its results' names.

    Args:
        inputs: The shape and dtype of each tensor, with one example for each index of axis 0.
        lacked_kinds: The activations that are to be spelled out, since the target lacks them.
        unrolls: Whether a scan must be unrolled, since the function itself stands in a loop.

    Raises:
        NoOperator: If an equation has no operator.
    """
    x = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in inputs]
    call = Call(function, constants, [np.zeros((1, *each.shape[1:]), each.dtype) for each in x])
    program = trace(call)
    example = Example(program, True, [True] * len(program.results), [])
    graph = match(example, x, Options(float_outputs=True), _patterns(lacked_kinds, unrolls))
    for node in unmatched(graph):
        raise NoOperator(next(iter(node.lines), node.name))
    choices = {node.name: Choice(in_float=is_in_float(node, True)) for node in graph.nodes}
    graph = typed_graph(graph, choices, target)
    layers = lower(graph, call.arrays, x, target).layers
    return list(layers.values()), [node.name for node in graph.outputs]
