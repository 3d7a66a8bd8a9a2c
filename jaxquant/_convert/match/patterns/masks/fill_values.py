"""Finds the fill values of masks, such as -1e9, which are so huge that they must set no range."""

from collections.abc import Container
from typing import Any

import jax
import numpy as np

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.nodes import Node, ancestors, before_products

# A constant of this size may be a fill value, as -1e4 is. Masks are mostly negative, so a positive
# value must be greater to count as one.
LEAST_FILL, LEAST_POSITIVE_FILL = 2**9, 2**13
# Such values lie within this factor of each other, since only a few masks add up.
_SPREAD = 8
# And they are constants. To within the size of the rest, there are at most this many.
_MAX_CONSTANTS = 8
# With the rest this much smaller, 8 bits would leave it at most 3.
GAP = 32
# Fewer small values than this lie below such a gap by chance.
_MIN_OTHERS = 3
_PASS_IT_ON = ("add", "subtract", "multiply", "concatenate", "requantize")


def least_fill(values: np.ndarray) -> float | None:
    """The least magnitude among such values. None if there are none, or only zeros beside them."""
    least = np.inf if np.isinf(values).any() else None
    sizes = abs(values[np.isfinite(values) & (values != 0)])
    while sizes.size and (greatest := sizes.max()) >= LEAST_FILL:
        huge, sizes = sizes[sizes >= greatest / _SPREAD], sizes[sizes < greatest / _SPREAD]
        floor = float(huge.min())
        is_great = floor >= (LEAST_FILL if values.min() <= -floor else LEAST_POSITIVE_FILL)
        if not is_great or sizes.size < _MIN_OTHERS or sizes.max() > floor / GAP:
            break
        if np.unique(huge // max(sizes.max(), greatest / 1000)).size > _MAX_CONSTANTS:
            break
        least = floor
    return least


def without_fills(found: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Puts zeros in both arrays wherever the second has a fill value."""
    if max(-expected.min(), expected.max()) >= LEAST_FILL and (least := least_fill(expected)):
        return np.where(abs(expected) < least, found, 0), np.where(
            abs(expected) < least, expected, 0
        )
    return found, expected


def hidden_masks(graph: NodeGraph, constants: dict[str, Any], widths: dict[str, float]) -> set[str]:
    """The nodes that hold such values, although no result showed them beside others.

    Calibration may have seen no padding, and so only the zeros of a mask. Or the sum with a mask is
    clamped at once. `widths` are those of the ranges that it saw.
    """
    found = set()
    for node in graph.nodes:
        if widths.get(node.name) == 0 and not node.is_product:
            arrays = (np.asarray(a, np.float32) for a in jax.tree.leaves(constants[node.name]))
            found |= {node.name for array in arrays if (abs(array) >= LEAST_FILL).any()}
        if node.kind in ("add", "subtract") and node.is_clamped:
            least = max(LEAST_FILL, GAP * widths[node.name])
            found |= {x.origin.name for x in node.inputs if widths[x.origin.name] >= least}
    return found


def carriers_of_fills(graph: NodeGraph, holders: Container[str]) -> set[Node]:
    """The nodes whose results may have such values, from the names of those that showed them."""
    carriers: set[Node] = set()
    for node in graph.nodes:
        # A maximum is right among codes too, where such values take the lowest.
        moves = node.keeps_params and node.kind not in ("max", "min", "max_pool")
        passes = (moves or node.is_affine or node.kind in _PASS_IT_ON) and not node.is_clamped
        if node.name in holders or (passes and carriers.intersection(node.inputs)):
            carriers.add(node)
    return carriers


def touched_by(carriers: set[Node], graph: NodeGraph) -> list[Node]:
    """Returns the nodes that make or read fill values, and so must run in float."""
    touched = {node for node in graph.nodes if carriers.intersection([node, *node.operands])}
    # A mask that is a step off would be far from zero once it is multiplied.
    preparing = before_products(graph.nodes)
    computed = [node for node in carriers if not node.is_plain]
    touched |= ancestors(x for node in computed for x in (node, *node.inputs) if x in preparing)
    return [
        node
        for node in graph.nodes
        if node in touched and node.is_real and not (node.keeps_params or node.is_plain)
        if node.kind not in ("input", "constant")
    ]
