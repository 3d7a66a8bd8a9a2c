"""This module finds the fill values of masks, such as -1e9, which are too huge to set a range."""

from collections.abc import Container
from typing import Any

import jax
import numpy as np

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.nodes import Node, ancestors, before_products

# A constant of this size may be a fill value, as -1e4 is. Masks are mostly negative, so a positive
# value must be greater to count as one.
LEAST_FILL, LEAST_POSITIVE_FILL = 2**9, 2**13
# Fill values lie within this factor of each other, since only a few masks add up.
_SPREAD = 8
# Fill values are constants, so they form at most this many clusters as wide as the other values.
_MAX_CONSTANTS = 8
# If the other values are this many times smaller, a shared range leaves them at most 3 of 8 bits.
GAP = 32
# Fewer small values than this may lie below such a gap by chance.
_MIN_OTHERS = 3
_PROPAGATING_KINDS = ("add", "subtract", "multiply", "concatenate", "requantize")


def least_fill(values: np.ndarray) -> float | None:
    """Returns the least fill magnitude, or None if there is no fill or only zeros beside it."""
    least = np.inf if np.isinf(values).any() else None
    magnitudes = abs(values[np.isfinite(values) & (values != 0)])
    while magnitudes.size and (greatest := magnitudes.max()) >= LEAST_FILL:
        is_top = magnitudes >= greatest / _SPREAD
        huge, magnitudes = magnitudes[is_top], magnitudes[~is_top]
        floor = float(huge.min())
        is_huge = floor >= (LEAST_FILL if values.min() <= -floor else LEAST_POSITIVE_FILL)
        if not is_huge or magnitudes.size < _MIN_OTHERS or magnitudes.max() > floor / GAP:
            break
        if np.unique(huge // max(magnitudes.max(), greatest / 1000)).size > _MAX_CONSTANTS:
            break
        least = floor
    return least


def without_fills(found: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Puts zeros in both arrays wherever the second has a fill value."""
    if max(-expected.min(), expected.max()) >= LEAST_FILL and (least := least_fill(expected)):
        is_ordinary = abs(expected) < least
        return np.where(is_ordinary, found, 0), np.where(is_ordinary, expected, 0)
    return found, expected


def hidden_masks(graph: NodeGraph, constants: dict[str, Any], widths: dict[str, float]) -> set[str]:
    """Returns the names of nodes with fill values that calibration did not see beside others.

    Calibration may have seen no padding, and so only the zeros of a mask. Or the sum with a mask is
    clamped at once. `widths` holds the width of each range that calibration saw.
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
    """Returns the nodes named in `holders`, and all nodes that may pass their fill values on."""
    carriers: set[Node] = set()
    for node in graph.nodes:
        # A maximum is also right on codes, where fill values take the lowest code.
        copies = node.keeps_params and node.kind not in ("max", "min", "max_pool")
        passes = copies or node.is_affine or node.kind in _PROPAGATING_KINDS
        passes = passes and not node.is_clamped
        if node.name in holders or (passes and carriers.intersection(node.inputs)):
            carriers.add(node)
    return carriers


def touched_by(carriers: set[Node], graph: NodeGraph) -> list[Node]:
    """Returns the nodes that make or read fill values, and so must run in float."""
    touched = {node for node in graph.nodes if carriers.intersection([node, *node.operands])}
    # A mask that is one quantization step off would be far from zero once it is multiplied.
    preparing = before_products(graph.nodes)
    computed = [node for node in carriers if not node.is_plain]
    touched |= ancestors(x for node in computed for x in (node, *node.inputs) if x in preparing)
    return [
        node
        for node in graph.nodes
        if node in touched and node.is_real and not (node.keeps_params or node.is_plain)
        if node.kind not in ("input", "constant")
    ]
