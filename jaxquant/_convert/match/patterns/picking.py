"""This module matches selection by fixed indices: flips, repeats, reflections, nearest resizing.

Running the equations on each element's index shows what they select, however they are written.
"""

import math
from typing import Any

import numpy as np

from jaxquant._convert.match.builder import Nodes, stand_in
from jaxquant._convert.match.patterns import movement
from jaxquant._convert.match.patterns.resize import give_resize
from jaxquant._tracing.primitives import RESHAPES, is_reshape
from jaxquant._tracing.probing import known_array
from jaxquant._tracing.program import Equation, Var
from jaxquant._tracing.regions import Region, regions
from jaxquant.ops._movement.resize import Sampling

_PICKING = {"broadcast_in_dim", "gather", "rev", "tile"}
_REARRANGING = {*_PICKING, *RESHAPES, "concatenate", "slice"}
_MAX_SIZE = 2**24  # float32 holds every index up to this exactly


def picking(nodes: Nodes, eqn: Equation) -> bool:
    def admits(eqn: Equation) -> bool:
        picked = eqn.inputs if eqn.name == "concatenate" else eqn.inputs[:1]
        return eqn.name in _REARRANGING and all(var.varies for var in picked)

    source = eqn.varying[0]
    if not admits(eqn) or source.size > _MAX_SIZE:
        return False
    for region in regions(source, admits):
        picks = any(e.name in _PICKING and not is_reshape(e) for e in region.eqns)
        is_free = eqn in region.eqns and not region.eqns & nodes.taken
        if picks and is_free and region.result.size and (indices := _indices_by_axis(region)):
            _add_nodes(nodes, region, indices)
            nodes.taken |= region.eqns
            return True
    return False


def _indices_by_axis(region: Region) -> list[np.ndarray] | None:
    """Returns the indices selected on each axis, or None if they depend on the other axes."""
    source, result = region.source, region.result
    numbers = np.arange(source.size, dtype=np.float32).reshape(source.shape)
    shapes = [result.shape] if len(result.shape) == len(source.shape) else []
    if result.source is not None and result.source.name == "gather":  # its indices have any rank
        for axis, size in enumerate(source.shape):
            if result.size * size % source.size == 0:
                picked = result.size * size // source.size
                shapes.append((*source.shape[:axis], picked, *source.shape[axis + 1 :]))
    if not shapes or (found := known_array(result, {source: numbers})) is None:
        return None
    if not (found >= 0).all() or not (found < source.size).all():
        return None
    for shape in shapes:
        grid = found.reshape(shape).astype(np.int64)
        lines = (np.moveaxis(grid, axis, -1)[(0,) * (len(shape) - 1)] for axis in range(len(shape)))
        indices = [np.unravel_index(line, source.shape)[axis] for axis, line in enumerate(lines)]
        if np.array_equal(numbers[np.ix_(*indices)], grid):
            return indices
    return None


def _operator_for(indices: np.ndarray, size: int) -> tuple[str, Any]:
    """Returns the operator that selects `indices` on an axis of that size, and its argument."""
    count, strides = len(indices), set(np.diff(indices).tolist()) or {1}
    if size == 1:
        return "broadcast", None
    if strides not in ({1}, {-1}):
        for half_pixel_centers in True, False:
            sampling = Sampling(size, count, False, half_pixel_centers)
            if np.array_equal(sampling.nearest(), indices):
                return f"nearest {half_pixel_centers}", sampling
    if len(strides) == 1 and (stride := strides.pop()):
        return "slice", range(indices[0], indices[-1] + stride, stride)
    for mode, max_width in ("reflect", size - 1), ("symmetric", size), ("edge", math.inf):
        for before in range(count - size + 1):
            widths = before, count - size - before
            may_fit = indices[before] == 0 and max(widths) <= max_width
            if may_fit and np.array_equal(np.pad(np.arange(size), widths, mode), indices):  # type: ignore[call-overload]
                return mode, widths
    return "gather", indices


def _add_nodes(nodes: Nodes, region: Region, indices: list[np.ndarray]) -> None:
    """Adds the nodes that select `indices`. Successive axes share an operator where they can."""
    x, groups = region.source, list[tuple[str, dict[int, Any]]]()
    for axis, (picked, size) in enumerate(zip(indices, x.shape, strict=True)):
        if not np.array_equal(picked, np.arange(size)):
            operator, argument = _operator_for(picked, size)
            limit = 1 if operator == "gather" else 2 if operator.startswith("nearest") else math.inf
            if not groups or groups[-1][0] != operator or len(groups[-1][1]) == limit:
                groups.append((operator, {}))
            groups[-1][1][axis] = argument
    for operator, by_axis in groups:
        result = stand_in([len(indices[a]) if a in by_axis else n for a, n in enumerate(x.shape)])
        if operator == "broadcast":
            movement.give_broadcast(nodes, x, result)
        elif operator == "slice":
            movement.give_slice(nodes, x, result, by_axis)
        elif operator == "gather":
            _give_gather(nodes, x, result, *by_axis.popitem())
        elif operator.startswith("nearest"):
            give_resize(nodes, x, result, "nearest", by_axis)
        else:
            movement.give_pad(nodes, x, result, by_axis, mode=operator)
        x = result
    axis_map = {a: a for a in range(len(indices))} if x.shape == region.result.shape else None
    movement.place_view(nodes, x, region.result, axis_map)


def _give_gather(nodes: Nodes, x: Var, result: Var, axis: int, indices: np.ndarray) -> None:
    layout, constant = nodes.layout(x), nodes.add("constant", [], indices.shape)
    constant.dtype, constant.constants = np.int32, lambda _: {"values": indices.astype(np.int32)}
    inputs = [nodes.arrange(x, layout), constant]
    nodes.give(result, layout, "gather", inputs, axis=layout.index((axis,)))
