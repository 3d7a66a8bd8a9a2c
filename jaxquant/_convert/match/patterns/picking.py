"""Steps that pick elements by fixed places: flips, repeats, reflections, nearest resizing.

Run on the numbers of the places, they show what they pick, however they are written.
"""

import math
from typing import Any

import numpy as np

from jaxquant._convert.match.builder import Nodes, stand_in
from jaxquant._convert.match.patterns.movement import (
    give_broadcast,
    give_pad,
    give_slice,
    place_moved,
)
from jaxquant._convert.match.patterns.resize import give_resize
from jaxquant._tracing.primitives import RESHAPES, is_reshape
from jaxquant._tracing.probing import known_array
from jaxquant._tracing.program import Equation, Var
from jaxquant._tracing.regions import Region, regions
from jaxquant.ops._movement.resize import Sampling

_PICKING = {"broadcast_in_dim", "gather", "rev", "tile"}
_REARRANGING = {*_PICKING, *RESHAPES, "concatenate", "slice"}
_MAX_SIZE = 2**24  # float32 can number so many places


def picking(nodes: Nodes, eqn: Equation) -> bool:
    def admits(eqn: Equation) -> bool:
        picked = eqn.inputs if eqn.name == "concatenate" else eqn.inputs[:1]
        return eqn.name in _REARRANGING and all(var.varies for var in picked)

    source = eqn.varying[0]
    if not admits(eqn) or source.size > _MAX_SIZE:
        return False
    for region in regions(source, admits):
        picks = any(s.name in _PICKING and not is_reshape(s) for s in region.eqns)
        is_free = eqn in region.eqns and not region.eqns & nodes.taken
        if picks and is_free and region.result.size and (places := _places_by_axis(region)):
            _give(nodes, region, places)
            nodes.taken |= region.eqns
            return True
    return False


def _places_by_axis(region: Region) -> list[np.ndarray] | None:
    """None unless what is picked along each axis is the same for all places on the others."""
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
        places = [np.unravel_index(line, source.shape)[axis] for axis, line in enumerate(lines)]
        if np.array_equal(numbers[np.ix_(*places)], grid):
            return places
    return None


def _way(places: np.ndarray, size: int) -> tuple[str, Any]:
    """What picks these places on an axis of that size, and its argument."""
    count, strides = len(places), set(np.diff(places).tolist()) or {1}
    if size == 1:
        return "broadcast", None
    if strides not in ({1}, {-1}):
        for half_pixel_centers in True, False:
            sampling = Sampling(size, count, False, half_pixel_centers)
            if np.array_equal(sampling.nearest(), places):
                return f"nearest {half_pixel_centers}", sampling
    if len(strides) == 1 and (stride := strides.pop()):
        return "slice", range(places[0], places[-1] + stride, stride)
    for mode, most in ("reflect", size - 1), ("symmetric", size), ("edge", math.inf):
        for before in range(count - size + 1):
            widths = before, count - size - before
            is_near = places[before] == 0 and max(widths) <= most
            if is_near and np.array_equal(np.pad(np.arange(size), widths, mode), places):  # type: ignore[call-overload]
                return mode, widths
    return "gather", places


def _give(nodes: Nodes, region: Region, places: list[np.ndarray]) -> None:
    x, groups = region.source, list[tuple[str, dict[int, Any]]]()
    for axis, (picked, size) in enumerate(zip(places, x.shape, strict=True)):
        if not np.array_equal(picked, np.arange(size)):
            way, argument = _way(picked, size)
            room = 1 if way == "gather" else 2 if way.startswith("nearest") else math.inf
            if not groups or groups[-1][0] != way or len(groups[-1][1]) == room:
                groups.append((way, {}))
            groups[-1][1][axis] = argument
    for way, by_axis in groups:
        result = stand_in([len(places[a]) if a in by_axis else n for a, n in enumerate(x.shape)])
        if way == "broadcast":
            give_broadcast(nodes, x, result)
        elif way == "slice":
            give_slice(nodes, x, result, by_axis)
        elif way == "gather":
            _give_gather(nodes, x, result, *by_axis.popitem())
        elif way.startswith("nearest"):
            give_resize(nodes, x, result, "nearest", by_axis)
        else:
            give_pad(nodes, x, result, by_axis, mode=way)
        x = result
    is_alike = x.shape == region.result.shape
    place_moved(nodes, x, region.result, dict(enumerate(range(len(places)))) if is_alike else None)


def _give_gather(nodes: Nodes, x: Var, result: Var, axis: int, places: np.ndarray) -> None:
    layout, indices = nodes.layout(x), nodes.add("constant", [], places.shape)
    indices.dtype, indices.constants = np.int32, lambda _: {"values": places.astype(np.int32)}
    inputs = [nodes.arrange(x, layout), indices]
    nodes.give(result, layout, "gather", inputs, axis=layout.index((axis,)))
