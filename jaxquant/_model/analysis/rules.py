"""Tries the rules on each step.

A rule looks at a step and the steps after it. If it knows the pattern, it adds nodes, marks the
later steps that it took, and returns True.
"""

from collections.abc import Sequence

from jaxquant._model.analysis import activations, operators, products
from jaxquant._model.analysis.nodes import Nodes
from jaxquant._model.analysis.primitives import is_reshape
from jaxquant._model.analysis.program import Step

# These bring a stretch of float steps to its end. Others are left in it, which saves a rounding.
_LAYER_RULES = (products.conv, products.product, operators.pool)
_RULES = (
    *_LAYER_RULES,
    activations.normalization,
    operators.view,
    activations.activation,
    products.affine,
    operators.arithmetic,
    operators.reduction,
    operators.concatenate,
    operators.pad,
    operators.slices,
    operators.stop_gradient,
)


def apply_rules(nodes: Nodes, steps: Sequence[Step]) -> None:
    for step in steps:
        if step in nodes.taken or not step.varying:
            continue
        has_reals = all(var.is_float for var in step.varying)
        has_elements = all(var.size for var in step.varying + step.outputs)
        rules = _RULES if all(map(nodes.is_placed, step.varying)) else _LAYER_RULES
        is_known = has_reals and has_elements and any(rule(nodes, step) for rule in rules)
        if not is_known and not is_reshape(step):
            nodes.reasons[step] = step.name
