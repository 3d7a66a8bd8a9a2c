"""Resizing. JAX writes a bilinear one as a product with a constant matrix for each axis."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxquant._convert.match.builder import Nodes, stand_in
from jaxquant._convert.match.patterns.movement import place_moved
from jaxquant._tracing.primitives import last_moved
from jaxquant._tracing.probing import known_array
from jaxquant._tracing.program import Equation, Var
from jaxquant.ops._movement.resize import Sampling

# Whether the corners are aligned, and whether the edges are.
_CONVENTIONS = (False, True), (True, False), (False, False)


def give_resize(
    nodes: Nodes, x: Var, result: Var, method: str, samplings: Mapping[int, Sampling]
) -> None:
    """`result` has the rank of `x`. The one or two samplings follow one convention."""
    layout, (_, _, corners, half) = nodes.image_layout(x, samplings), next(iter(samplings.values()))
    node = nodes.give(result, layout, "resize", [nodes.arrange(x, layout)], method=method)
    node.options |= {"size": node.shape[1:3], "align_corners": corners, "half_pixel_centers": half}


class _Blend(NamedTuple):
    axis: int
    sampling: Sampling
    moved: dict[int, int]  # where each axis of the operand is in the result


def _blend(eqn: Equation | None) -> _Blend | None:
    if eqn is None or eqn.name != "dot_general" or all(var.varies for var in eqn.inputs):
        return None
    side = int(eqn.inputs[1].varies)
    x, matrix = eqn.inputs[side], eqn.inputs[1 - side]
    contracted, batch = eqn.params["dimension_numbers"]
    if len(matrix.shape) != 2 or len(contracted[0]) != 1 or batch[0] or matrix.source is None:
        return None
    if (weights := known_array(matrix)) is None or matrix.shape[0] == matrix.shape[1]:
        return None
    (axis,), weights = contracted[side], weights.T if contracted[1 - side][0] else weights
    for convention in _CONVENTIONS:
        sampling = Sampling(weights.shape[0], weights.shape[1], *convention)
        distances = abs(np.arange(sampling.size)[:, None] - sampling.places())
        tolerance = 2**-8 if weights.itemsize == 2 else 2**-12
        if np.allclose(np.float64(weights), np.maximum(1 - distances, 0), 0, tolerance):
            others = [other for other in range(len(x.shape)) if other != axis]
            order = [axis, *others] if side else [*others, axis]
            return _Blend(axis, sampling, {other: order.index(other) for other in order})
    return None


def bilinear(nodes: Nodes, eqn: Equation) -> bool:
    if (first := _blend(eqn)) is None:
        return False
    (x,), result = eqn.varying, eqn.output
    samplings, moved = {first.axis: first.sampling}, first.moved
    between, by_views, views = last_moved(result)
    if (after := between.sole_user) and (second := _blend(after)):
        so_far = {axis: by_views[place] for axis, place in moved.items() if place in by_views}
        axis = next((axis for axis, place in so_far.items() if place == second.axis), first.axis)
        if axis != first.axis and second.sampling[2:] == first.sampling[2:]:
            samplings[axis], result = second.sampling, after.output
            moved = {axis: second.moved[place] for axis, place in so_far.items()}
            nodes.taken |= {*views, after}
    resized = stand_in(
        [samplings[a].pixels if a in samplings else n for a, n in enumerate(x.shape)]
    )
    give_resize(nodes, x, resized, "bilinear", samplings)
    place_moved(nodes, resized, result, moved)
    return True
