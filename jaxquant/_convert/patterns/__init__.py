"""Tries the patterns on each step.

A pattern looks at a step and the steps after it. If it knows them, it adds nodes, marks the
later steps that it took, and returns True.
"""

from collections.abc import Callable, Sequence

from jaxquant._convert.patterns import (
    activations,
    affine,
    arithmetic,
    dropout,
    embedding,
    loops,
    masking,
    masks,
    movement,
    normalization,
    picking,
    plain,
    pools,
    products,
    reductions,
    resize,
)
from jaxquant._convert.placing import Nodes
from jaxquant._tracing.noise import NOISY_STEPS
from jaxquant._tracing.primitives import is_reshape
from jaxquant._tracing.program import Step

Pattern = Callable[[Nodes, Step], bool]

# These bring a stretch of float steps to its end. Others are left in it, which saves a rounding.
_LAYER_PATTERNS = (resize.bilinear, products.conv, products.product, pools.pool)
_PATTERNS = (
    *_LAYER_PATTERNS,
    dropout.dropout,
    normalization.normalization,
    picking.picking,
    movement.view,
    activations.activation,
    masking.masking,
    affine.affine,
    arithmetic.arithmetic,
    arithmetic.extreme,
    reductions.reduction,
    reductions.place_of_extreme,
    movement.concatenate,
    movement.stack,
    movement.broadcast,
    movement.pad,
    movement.slices,
    movement.stop_gradient,
)
_LATER_THAN_FIRST_RELEASE = {
    *(resize.bilinear, picking.picking, masking.masking, arithmetic.extreme),
    *(reductions.place_of_extreme, movement.stack, movement.broadcast),
}


def apply_patterns(nodes: Nodes, steps: Sequence[Step], is_in_loop: bool = False) -> None:
    plain.find_sides(nodes, steps)
    for step in steps:
        if step in nodes.taken or not step.varying or nodes.is_placed(step.output):
            continue
        if step.name == "scan" and not nodes.reading.first_kinds:
            is_known = loops.scan(nodes, step, apply_patterns, is_in_loop)
        else:
            is_known = any(pattern(nodes, step) for pattern in _patterns_for(nodes, step))
        if not is_known and not is_reshape(step) and step.name not in NOISY_STEPS:
            nodes.reasons[step] = step.name


def _patterns_for(nodes: Nodes, step: Step) -> Sequence[Pattern]:
    if not all(var.size for var in step.varying + step.outputs):
        return ()
    has_reals = all(var.is_float for var in step.varying) or step.name in NOISY_STEPS
    unplaced = [var for var in step.varying if not nodes.is_placed(var)]
    is_at_hand = all(nodes.sides.get(var) for var in unplaced)
    of_reals = (_PATTERNS if is_at_hand else _LAYER_PATTERNS) * has_reals
    if nodes.reading.first_kinds:
        return [pattern for pattern in of_reals if pattern not in _LATER_THAN_FIRST_RELEASE]
    if nodes.sides.get(step.output) and (unplaced or not has_reals):  # it waits for a reader
        return masks.masked_softmax, *[normalization.normalization] * has_reals
    return (
        embedding.embedding,
        masking.indexing,
        masks.masked_softmax,
        *(of_reals or [masking.masking]),
    )
