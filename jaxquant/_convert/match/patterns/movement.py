"""Steps that move data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxquant._convert.match.builder import Nodes, plain_layout, shape_in, stand_in
from jaxquant._convert.nodes import Node
from jaxquant._tracing.primitives import is_reshape, long_axes, moved_axes
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Equation, Var


def place_moved(nodes: Nodes, x: Var, result: Var, moved: Mapping[int, int] | None) -> None:
    """`moved` says where each long axis goes. Without it, `result` is `x` reshaped."""
    if moved is None:
        nodes.place(result, nodes.in_order(x, long_axes(x)), plain_layout(long_axes(result)))
    else:
        node, order = nodes.locate(x)
        nodes.place(result, node, plain_layout(moved[axis] for axis in order))


def view(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name != "transpose" and not is_reshape(eqn):
        return False
    place_moved(nodes, eqn.inputs[0], eqn.output, moved_axes(eqn))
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
    place = 1 + sum(other < axis for other in order)
    parts, whole = plain_layout(order), plain_layout(other + (other >= axis) for other in order)
    parts.insert(place, ())
    whole.insert(place, (axis,))
    inputs = [nodes.arrange(var, parts) for var in eqn.inputs]
    nodes.give(eqn.output, whole, "concatenate", inputs, axis=place)
    return True


def give_broadcast(nodes: Nodes, x: Var, result: Var) -> None:
    """The two have one rank."""
    layout = nodes.layout(x, long_axes(result))
    shape = (-1, *shape_in(layout, result)[1:])
    nodes.give(result, layout, "broadcast", [nodes.arrange(x, layout)], shape=shape)


def with_new_axes(nodes: Nodes, x: Var, eqn: Equation) -> Var:
    """`x` at the rank that this step broadcasts it to."""
    places = dict(enumerate(eqn.params["broadcast_dimensions"]))
    sizes = {places[axis]: size for axis, size in enumerate(x.shape)}
    result = stand_in([sizes.get(axis, 1) for axis in range(len(eqn.output.shape))], x.dtype)
    place_moved(nodes, x, result, places)
    return result


def broadcast(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name != "broadcast_in_dim":
        return False
    give_broadcast(nodes, with_new_axes(nodes, eqn.inputs[0], eqn), eqn.output)
    return True


def widths_of(eqn: Equation) -> dict[int, tuple[int, int]] | None:
    """By axis, if it only pads the ends with a known number."""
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
    """`result` has the rank of `x`."""
    layout = nodes.layout(x)
    bounds: list[Any] = [(None, None, 1)] * len(layout)
    for place, group in enumerate(layout):
        for places in (kept[axis] for axis in group if axis in kept):
            stop = places[-1] + int(math.copysign(1, places.step))
            bounds[place] = (places.start, stop if stop >= 0 else None, places.step)
    node = nodes.give(result, layout, kind, [nodes.arrange(x, layout)], bounds=tuple(bounds))
    node.name, node.options["shape"] = "slice_#", (-1, *node.shape[1:])


def kept_by(eqn: Equation) -> list[dict[int, range]] | None:
    """What each result of a slicing step keeps of each axis."""
    shape, params = eqn.inputs[0].shape, eqn.params
    starts: Sequence[Sequence[Any]]
    if eqn.name == "slice":
        starts = [params["start_indices"]]
    elif eqn.name == "split":
        ends = [sum(params["sizes"][:index]) for index in range(len(eqn.outputs))]
        starts = [[end * (axis == params["axis"]) for axis in range(len(shape))] for end in ends]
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
            place_moved(nodes, part, result, {a: a - (a > axis) for a in long_axes(part)})
        return True
    if (kept := kept_by(eqn)) is None:
        return False
    for result, places in zip(eqn.outputs, kept, strict=True):
        give_slice(nodes, x, result, places, "split" if eqn.name == "split" else "slice")
    return True
