"""This module matches reshapes, transposes, concatenations, broadcasts and slices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxquant._convert.match.builder import Nodes, plain_layout, shape_in, stand_in
from jaxquant._convert.nodes import Node
from jaxquant._tracing.primitives import is_reshape, long_axes, moved_axes
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Equation, Var


def place_view(nodes: Nodes, x: Var, result: Var, axis_map: Mapping[int, int] | None) -> None:
    """Places `result` as `x` with each long axis sent to `axis_map[axis]`, or else reshaped."""
    if axis_map is None:
        nodes.place(result, nodes.in_order(x, long_axes(x)), plain_layout(long_axes(result)))
    else:
        node, order = nodes.locate(x)
        nodes.place(result, node, plain_layout(axis_map[axis] for axis in order))


def view(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name != "transpose" and not is_reshape(eqn):
        return False
    place_view(nodes, eqn.inputs[0], eqn.output, moved_axes(eqn))
    return True


def stop_gradient(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name != "stop_gradient":
        return False
    layout = nodes.layout(eqn.inputs[0])
    x = nodes.arrange(eqn.inputs[0], layout)
    node = nodes.give(eqn.output, layout, "reshape", [x], shape=(-1, *x.shape[1:]))
    node.name, node.stops_gradient = "stop_gradient_#", True
    return True


def concatenate(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name != "concatenate":
        return False
    axis = eqn.params["dimension"]
    layout = nodes.layout(max(eqn.varying, key=lambda var: var.size), [axis])
    inputs = [nodes.arrange(var, layout) for var in eqn.inputs if var.size]
    nodes.give(eqn.output, layout, "concatenate", inputs, axis=layout.index((axis,)))
    return True


def stack(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name != "stack":
        return False
    axis, order = eqn.params["axis"], nodes.locate(eqn.varying[0]).order
    position = 1 + sum(other < axis for other in order)
    part_layout = plain_layout(order)
    layout = plain_layout(a + 1 if a >= axis else a for a in order)
    part_layout.insert(position, ())
    layout.insert(position, (axis,))
    inputs = [nodes.arrange(var, part_layout) for var in eqn.inputs]
    nodes.give(eqn.output, layout, "concatenate", inputs, axis=position)
    return True


def give_broadcast(nodes: Nodes, x: Var, result: Var) -> None:
    """Adds a node that broadcasts `x` to `result`, which has the same rank."""
    layout = nodes.layout(x, long_axes(result))
    shape = (-1, *shape_in(layout, result)[1:])
    nodes.give(result, layout, "broadcast", [nodes.arrange(x, layout)], shape=shape)


def with_new_axes(nodes: Nodes, x: Var, eqn: Equation, axis_map: dict[int, int], dtype: Any) -> Var:
    """Returns a view of `x` at the rank of `eqn`'s result, with its axes sent by `axis_map`."""
    sizes = {axis_map[axis]: x.shape[axis] for axis in long_axes(x)}
    result = stand_in([sizes.get(axis, 1) for axis in range(len(eqn.output.shape))], dtype)
    place_view(nodes, x, result, axis_map)
    return result


def broadcast(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name != "broadcast_in_dim":
        return False
    x, axis_map = eqn.inputs[0], dict(enumerate(eqn.params["broadcast_dimensions"]))
    give_broadcast(nodes, with_new_axes(nodes, x, eqn, axis_map, x.dtype), eqn.output)
    return True


def widths_of(eqn: Equation) -> dict[int, tuple[int, int]] | None:
    """Returns a pad's widths by axis, or None unless it only pads ends with a known number."""
    triples = [tuple(map(int, triple)) for triple in eqn.params["padding_config"]]
    if known_number(eqn.inputs[1]) is None or any(min(t) < 0 or t[2] for t in triples):
        return None
    return {axis: (triple[0], triple[1]) for axis, triple in enumerate(triples) if any(triple)}


def give_pad(nodes: Nodes, x: Var, result: Var, widths: Mapping[int, Any], **options: Any) -> Node:
    layout = nodes.layout(x, widths)
    listed = tuple(widths.get(group[0], (0, 0)) if group else (0, 0) for group in layout)
    return nodes.give(result, layout, "pad", [nodes.arrange(x, layout)], widths=listed, **options)


def give_slice(
    nodes: Nodes, x: Var, result: Var, kept: Mapping[int, range], kind: str = "slice"
) -> None:
    """Adds a node that keeps the `kept` indices of `x`. `result` has the rank of `x`."""
    layout = nodes.layout(x)
    bounds: list[Any] = [(None, None, 1)] * len(layout)
    for position, group in enumerate(layout):
        for indices in (kept[axis] for axis in group if axis in kept):
            stop = indices[-1] + int(math.copysign(1, indices.step))
            bounds[position] = (indices.start, stop if stop >= 0 else None, indices.step)
    node = nodes.give(result, layout, kind, [nodes.arrange(x, layout)], bounds=tuple(bounds))
    node.name, node.options["shape"] = "slice_#", (-1, *node.shape[1:])


def kept_by(eqn: Equation) -> list[dict[int, range]] | None:
    """Returns the indices that each result of a static slice keeps on each axis, or else None."""
    shape, params = eqn.inputs[0].shape, eqn.params
    starts: Sequence[Sequence[Any]]
    if eqn.name == "slice":
        starts = [params["start_indices"]]
    elif eqn.name == "split":
        offsets = [sum(params["sizes"][:index]) for index in range(len(eqn.outputs))]
        starts = [[n if a == params["axis"] else 0 for a in range(len(shape))] for n in offsets]
    elif eqn.name == "dynamic_slice":
        known = [known_number(var) for var in eqn.inputs[1:]]
        if None in known:
            return None
        triples = zip(known, shape, eqn.output.shape, strict=True)
        starts = [[min(max(start or 0, 0), size - kept) for start, size, kept in triples]]
    else:
        return None
    strides = params.get("strides") or (1,) * len(shape)
    return [
        {
            axis: range(int(start), shape[axis], int(stride))[:size]
            for axis, (start, stride, size) in enumerate(zip(first, strides, y.shape, strict=True))
        }
        for first, y in zip(starts, eqn.outputs, strict=True)
    ]


def slices(nodes: Nodes, eqn: Equation) -> bool:
    x = eqn.inputs[0]
    if eqn.name == "unstack":
        axis = eqn.params["axis"]
        for index, result in enumerate(eqn.outputs):
            part = stand_in([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
            give_slice(nodes, x, part, {axis: range(index, index + 1)}, "split")
            place_view(nodes, part, result, {a: a - 1 if a > axis else a for a in long_axes(part)})
        return True
    if (kept := kept_by(eqn)) is None:
        return False
    for result, indices in zip(eqn.outputs, kept, strict=True):
        give_slice(nodes, x, result, indices, "split" if eqn.name == "split" else "slice")
    return True
