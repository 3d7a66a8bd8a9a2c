"""This module matches resizing. JAX's bilinear one multiplies each axis by a constant matrix."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxquant._convert.match.builder import Nodes, stand_in
from jaxquant._convert.match.patterns.movement import place_view
from jaxquant._tracing.primitives import last_moved
from jaxquant._tracing.probing import known_array
from jaxquant._tracing.program import Equation, Var
from jaxquant.ops._movement.resize import Sampling

# Each convention is a pair of `align_corners` and `half_pixel_centers`.
_CONVENTIONS = (False, True), (True, False), (False, False)


def give_resize(
    nodes: Nodes, x: Var, result: Var, method: str, samplings: Mapping[int, Sampling]
) -> None:
    """Adds a resize node for one or two samplings of one convention. `result` has `x`'s rank."""
    layout, (_, _, corners, half) = nodes.image_layout(x, samplings), next(iter(samplings.values()))
    node = nodes.give(result, layout, "resize", [nodes.arrange(x, layout)], method=method)
    node.options |= {"size": node.shape[1:3], "align_corners": corners, "half_pixel_centers": half}


class _Interpolation(NamedTuple):
    axis: int
    sampling: Sampling
    axis_map: dict[int, int]  # where each axis of the operand is in the result


def _interpolation(eqn: Equation | None) -> _Interpolation | None:
    """Returns the linear interpolation along one axis that `eqn` computes, or else None."""
    if eqn is None or eqn.name != "dot_general" or all(var.varies for var in eqn.inputs):
        return None
    x_index, w_index = (1, 0) if eqn.inputs[1].varies else (0, 1)
    x, matrix = eqn.inputs[x_index], eqn.inputs[w_index]
    contracted, batch = eqn.params["dimension_numbers"]
    if len(matrix.shape) != 2 or len(contracted[0]) != 1 or batch[0] or matrix.source is None:
        return None
    if (weights := known_array(matrix)) is None or matrix.shape[0] == matrix.shape[1]:
        return None
    (axis,), weights = contracted[x_index], weights.T if contracted[w_index][0] else weights
    for convention in _CONVENTIONS:
        sampling = Sampling(weights.shape[0], weights.shape[1], *convention)
        distances = abs(np.arange(sampling.size)[:, None] - sampling.places())
        tolerance = 2**-8 if weights.itemsize == 2 else 2**-12
        if np.allclose(np.float64(weights), np.maximum(1 - distances, 0), 0, tolerance):
            others = [other for other in range(len(x.shape)) if other != axis]
            order = [axis, *others] if x_index else [*others, axis]
            return _Interpolation(axis, sampling, {other: order.index(other) for other in order})
    return None


def bilinear(nodes: Nodes, eqn: Equation) -> bool:
    if (first := _interpolation(eqn)) is None:
        return False
    (x,), result = eqn.varying, eqn.output
    samplings, axis_map = {first.axis: first.sampling}, first.axis_map
    between, view_map, views = last_moved(result)
    if (after := between.sole_user) and (second := _interpolation(after)):
        composed = {axis: view_map[new] for axis, new in axis_map.items() if new in view_map}
        axis = next((axis for axis, new in composed.items() if new == second.axis), first.axis)
        if axis != first.axis and second.sampling[2:] == first.sampling[2:]:
            samplings[axis], result = second.sampling, after.output
            axis_map = {axis: second.axis_map[new] for axis, new in composed.items()}
            nodes.taken |= {*views, after}
    shape = [samplings[a].pixels if a in samplings else n for a, n in enumerate(x.shape)]
    resized = stand_in(shape)
    give_resize(nodes, x, resized, "bilinear", samplings)
    place_view(nodes, resized, result, axis_map)
    return True
