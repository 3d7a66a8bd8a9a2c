"""Tries the patterns on each step.

A pattern looks at a step and the steps after it. If it knows them, it adds nodes, marks the
later steps that it took, and returns True.
"""

from collections.abc import Sequence

from jaxquant._convert.nodes import Nodes
from jaxquant._convert.patterns import (
    activations,
    affine,
    arithmetic,
    dropout,
    movement,
    normalization,
    pools,
    products,
    reductions,
)
from jaxquant._tracing.noise import NOISY_STEPS
from jaxquant._tracing.primitives import is_reshape
from jaxquant._tracing.program import Step

# These bring a stretch of float steps to its end. Others are left in it, which saves a rounding.
_LAYER_PATTERNS = (products.conv, products.product, pools.pool)
_PATTERNS = (
    *_LAYER_PATTERNS,
    dropout.dropout,
    normalization.normalization,
    movement.view,
    activations.activation,
    affine.affine,
    arithmetic.arithmetic,
    reductions.reduction,
    movement.concatenate,
    movement.pad,
    movement.slices,
    movement.stop_gradient,
)


def apply_patterns(nodes: Nodes, steps: Sequence[Step]) -> None:
    for step in steps:
        if step in nodes.taken or not step.varying:
            continue
        has_reals = all(var.is_float for var in step.varying) or step.name in NOISY_STEPS
        has_elements = all(var.size for var in step.varying + step.outputs)
        patterns = _PATTERNS if all(map(nodes.is_placed, step.varying)) else _LAYER_PATTERNS
        is_known = has_reals and has_elements and any(pattern(nodes, step) for pattern in patterns)
        if not is_known and not is_reshape(step) and step.name not in NOISY_STEPS:
            nodes.reasons[step] = step.name
