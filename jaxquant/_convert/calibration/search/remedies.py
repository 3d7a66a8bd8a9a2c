"""Proposes the remedies that cost little or no time to run. The search keeps those that help."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np

from jaxquant._convert.calibration.choosing import Changes, Chooser
from jaxquant._convert.calibration.search.sensitivity import CLIPS, Costs
from jaxquant._convert.nodes import Node
from jaxquant._convert.scales import Choice, Choices
from jaxquant._types.qparams import QParams

_LEAST_GAIN = 2  # A tensor is clipped only if that lowers its cost by this factor.
# Up to `_FLOAT_SHARE` of all weights may stay floats, which keeps a file below a third of the float
# model's size. Up to `_FLOAT_COUNT` weights may do so in any case.
_FLOAT_SHARE, _FLOAT_COUNT = 1 / 40, 2**16


def corrected_biases(
    chooser: Chooser, changes: Changes, costs: Mapping[str, Costs]
) -> dict[str, Choice]:
    """Returns the adjustments, with a correction for each bias that would lower a layer's cost."""
    adjustments = dict(changes.adjustments)
    for name, own in costs.items():
        if name not in chooser.stated and own.bias.any() and own.weights[1] < own.weights[0]:
            step = max(abs(own.bias).max() / 100, 1e-30)
            correction = QParams(step, np.round(-own.bias / step), axis=-1)
            adjustments[name] = dataclasses.replace(
                adjustments.get(name, Choice()), correction=correction
            )
    return adjustments


def clipping_limits(
    chooser: Chooser, choices: Choices, costs: Mapping[str, Costs]
) -> dict[str, float]:
    """Returns where to clip each tensor whose outliers in the sample matter little."""
    graph, limits = chooser.seen.graph, {}
    results = {node.origin for node in graph.outputs}
    for node in graph.nodes:
        own, params = costs.get(node.name), choices[node.name].result
        if own is None or params is None or node in results or node.record.fixed_range:
            continue
        is_free = node.name not in chooser.stated and chooser.recipes[node.name].method == "minmax"
        if is_free and own.fills_range and _LEAST_GAIN * own.result.min() < own.result[0]:
            ends = np.array([params.qtype.qmin, params.qtype.qmax]) - float(params.zero_point)
            limits[node.name] = CLIPS[own.result.argmin()] * abs(ends).max() * float(params.scale)
    return limits


def norms_to_smooth(chooser: Chooser, choices: Choices) -> frozenset[str]:
    """Returns the normalizations that dense layers read, and that are not equalized in place."""
    read = (node.inputs[0] for node in chooser.seen.graph.nodes if node.kind == "dense")
    names = {node.name for node in read if node.is_norm} - chooser.stated.keys()
    return frozenset(
        name
        for name in names
        if chooser.recipes[name].smoothing is None and not choices[name].result_factors
    )


def weights_to_keep(
    chooser: Chooser,
    changes: Changes,
    costs: Mapping[str, Costs],
    may_change: Callable[[Node], bool],
) -> dict[Node, float]:
    """Returns the few layers whose weights cost the most for their size, with that cost."""
    nodes = [node for node in chooser.seen.graph.nodes if node.is_product and node.weights_shape]
    sizes = {node: math.prod(node.weights_shape) for node in nodes}
    room, chosen = max(_FLOAT_SHARE * sum(sizes.values()), _FLOAT_COUNT), {}

    def cost(node: Node) -> float:
        is_corrected = changes.adjustments.get(node.name, Choice()).correction is not None
        return costs[node.name].weights[int(is_corrected)]

    for node in sorted(filter(may_change, nodes), key=lambda node: -cost(node) / sizes[node]):
        if sizes[node] <= room:
            room, chosen[node] = room - sizes[node], cost(node)
    return chosen
