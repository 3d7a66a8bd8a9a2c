"""This package holds the patterns, and tries them on each equation.

A pattern looks at an equation and those after it. If it recognizes them, it adds nodes, marks the
later equations as taken, and returns True.
"""

import functools
from collections.abc import Sequence

from jaxquant._convert.match.builder import Layout, Nodes, Pattern, Patterns, plain_layout
from jaxquant._convert.match.patterns import (
    activations,
    affine,
    arithmetic,
    dropout,
    embedding,
    loops,
    movement,
    normalization,
    padding,
    picking,
    plain,
    pools,
    products,
    reductions,
    resize,
    single_elements,
)
from jaxquant._convert.match.patterns.masks.applied import applied_mask, gather_as_mask
from jaxquant._convert.match.patterns.masks.softmax import find_added_masks, masked_softmax
from jaxquant._convert.match.patterns.pixels import find_pixels
from jaxquant._convert.nodes import Node
from jaxquant._tracing.noise import NOISY_PRIMITIVES
from jaxquant._tracing.primitives import is_reshape
from jaxquant._tracing.program import Equation, Var

# Only these patterns are tried right after equations that run in float. Any other operation stays
# in float there, which saves a rounding.
_LAYER_PATTERNS = (resize.bilinear, products.conv, products.product, pools.pool)
_NORMALIZATIONS = (
    single_elements.softmax,
    single_elements.reduction,
    normalization.normalization,
    normalization.group_normalization,
    normalization.other_normalization,
)
FOR_FLOATS = (
    *_LAYER_PATTERNS,
    dropout.dropout,
    *_NORMALIZATIONS,
    picking.picking,
    movement.view,
    activations.activation,
    applied_mask,
    affine.affine,
    arithmetic.arithmetic,
    arithmetic.extreme,
    reductions.reduction,
    reductions.argmax_or_argmin,
    movement.concatenate,
    movement.stack,
    movement.broadcast,
    padding.pad,
    movement.slices,
    movement.stop_gradient,
)


def apply_patterns(nodes: Nodes, eqns: Sequence[Equation], is_in_loop: bool = False) -> None:
    """Tries the candidate patterns on each equation, and notes those that none matches."""
    nodes.patterns.survey(nodes, eqns)
    for eqn in eqns:
        if eqn in nodes.taken or not eqn.varying or nodes.is_placed(eqn.output):
            continue
        candidates = nodes.patterns.candidates(nodes, eqn, is_in_loop)
        is_matched = any(pattern(nodes, eqn) for pattern in candidates)
        if not is_matched and not is_reshape(eqn) and eqn.name not in NOISY_PRIMITIVES:
            nodes.reasons[eqn] = eqn.name


def _place_input(nodes: Nodes, var: Var, node: Node, layout: Layout) -> None:
    if pixels := find_pixels(var):
        var, layout, node.pixels = pixels.value, plain_layout(pixels.order), pixels.params
        nodes.taken.update(pixels.eqns)
    nodes.place_input(var, node, layout)
    nodes.from_inputs[var] = not var.is_float


def _survey(nodes: Nodes, eqns: Sequence[Equation]) -> None:
    plain.find_input_values(nodes, eqns)
    find_added_masks(nodes, eqns)


def has_reals(eqn: Equation) -> bool:
    """Returns whether all varying operands of `eqn` are floats, or it applies noise."""
    return all(var.is_float for var in eqn.varying) or eqn.name in NOISY_PRIMITIVES


def _candidates(nodes: Nodes, eqn: Equation, is_in_loop: bool) -> Sequence[Pattern]:
    if eqn in nodes.kept_whole or not all(var.size for var in eqn.varying + eqn.outputs):
        return ()
    if eqn.name == "scan":
        return [functools.partial(loops.scan, apply_patterns=apply_patterns, is_in_loop=is_in_loop)]
    unplaced, is_real = [var for var in eqn.varying if not nodes.is_placed(var)], has_reals(eqn)
    if nodes.from_inputs.get(eqn.output) and (unplaced or not is_real):  # A reader will place it.
        return (masked_softmax, *_NORMALIZATIONS[2:]) if is_real else [masked_softmax]
    for_floats = FOR_FLOATS if all(map(nodes.from_inputs.get, unplaced)) else _LAYER_PATTERNS
    others = for_floats if is_real else (applied_mask,)
    return embedding.embedding, gather_as_mask, masked_softmax, *others


PATTERNS = Patterns(_place_input, _survey, _candidates, products.layer_name, activations.TOLERANCE)
