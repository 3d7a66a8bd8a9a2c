"""Steps that move data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxquant._convert.nodes import Node
from jaxquant._convert.placing import Nodes, plain_layout, shape_in, stand_in
from jaxquant._graph.kinds.softmax import LEAST_NEVER, LEAST_POSITIVE_NEVER
from jaxquant._tracing.primitives import is_reshape, last_moved, long_axes, moved_axes
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Step, Var

_MAXIMA = ("reduce_window_max", "reduce_max")


def place_moved(nodes: Nodes, x: Var, result: Var, moved: Mapping[int, int] | None) -> None:
    """`moved` says where each long axis goes. Without it, `result` is `x` reshaped."""
    if moved is None:
        nodes.place(result, nodes.in_order(x, long_axes(x)), plain_layout(long_axes(result)))
    else:
        node, order = nodes.locate(x)
        nodes.place(result, node, plain_layout(moved[axis] for axis in order))


def view(nodes: Nodes, step: Step) -> bool:
    if step.name != "transpose" and not is_reshape(step):
        return False
    place_moved(nodes, step.inputs[0], step.output, moved_axes(step))
    return True


def stop_gradient(nodes: Nodes, step: Step) -> bool:
    if step.name != "stop_gradient":
        return False
    layout = nodes.layout(step.inputs[0])
    x = nodes.arrange(step.inputs[0], layout)
    node = nodes.give(step.output, layout, "reshape", [x], shape=(-1, *x.shape[1:]))
    node.name, node.stops_gradient = "stop_gradient_#", True
    return True


def concatenate(nodes: Nodes, step: Step) -> bool:
    if step.name != "concatenate":
        return False
    if nodes.reading.first_kinds and not all(var.varies for var in step.inputs):
        return False
    axis = step.params["dimension"]
    layout = nodes.layout(max(step.varying, key=lambda var: var.size), [axis])
    inputs = [nodes.arrange(var, layout) for var in step.inputs if var.size]
    nodes.give(step.output, layout, "concatenate", inputs, axis=layout.index((axis,)))
    return True


def stack(nodes: Nodes, step: Step) -> bool:
    if step.name != "stack":
        return False
    axis, order = step.params["axis"], nodes.locate(step.varying[0]).order
    place = 1 + sum(other < axis for other in order)
    parts, whole = plain_layout(order), plain_layout(other + (other >= axis) for other in order)
    parts.insert(place, ())
    whole.insert(place, (axis,))
    inputs = [nodes.arrange(var, parts) for var in step.inputs]
    nodes.give(step.output, whole, "concatenate", inputs, axis=place)
    return True


def give_broadcast(nodes: Nodes, x: Var, result: Var) -> None:
    """The two have one rank."""
    layout = nodes.layout(x, long_axes(result))
    shape = (-1, *shape_in(layout, result)[1:])
    nodes.give(result, layout, "broadcast", [nodes.arrange(x, layout)], shape=shape)


def with_new_axes(nodes: Nodes, x: Var, step: Step) -> Var:
    """`x` at the rank that this step broadcasts it to."""
    places = dict(enumerate(step.params["broadcast_dimensions"]))
    sizes = {places[axis]: size for axis, size in enumerate(x.shape)}
    result = stand_in([sizes.get(axis, 1) for axis in range(len(step.output.shape))], x.dtype)
    place_moved(nodes, x, result, places)
    return result


def broadcast(nodes: Nodes, step: Step) -> bool:
    if step.name != "broadcast_in_dim":
        return False
    give_broadcast(nodes, with_new_axes(nodes, step.inputs[0], step), step.output)
    return True


def widths_of(step: Step) -> dict[int, tuple[int, int]] | None:
    """By axis, if it only pads the ends with a known number."""
    triples = [tuple(map(int, triple)) for triple in step.params["padding_config"]]
    if known_number(step.inputs[1]) is None or any(min(t) < 0 or t[2] for t in triples):
        return None
    return {axis: (triple[0], triple[1]) for axis, triple in enumerate(triples) if any(triple)}


def give_pad(nodes: Nodes, x: Var, result: Var, widths: Mapping[int, Any], **options: Any) -> Node:
    layout = nodes.layout(x, widths)
    listed = tuple(widths.get(group[0], (0, 0)) if group else (0, 0) for group in layout)
    return nodes.give(result, layout, "pad", [nodes.arrange(x, layout)], widths=listed, **options)


def pad(nodes: Nodes, step: Step) -> bool:
    if step.name != "pad" or (widths := widths_of(step)) is None:
        return False
    x, value = step.inputs[0], known_number(step.inputs[1])
    if not value:
        give_pad(nodes, x, step.output, widths)
        return True
    after = last_moved(step.output)[0].sole_user
    # The lowest code serves a maximum as well as any huge negative number does.
    is_lost = value <= -LEAST_NEVER and after is not None and after.name in _MAXIMA
    if nodes.reading.first_kinds or not (is_lost or -LEAST_NEVER < value < LEAST_POSITIVE_NEVER):
        return False
    node = give_pad(nodes, x, step.output, widths, value=max(value, -(2.0**100)))
    if not is_lost:  # The input's range may lack the value.
        node.inputs = [nodes.add("requantize", node.inputs, node.inputs[0].shape)]
    return True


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


def kept_by(step: Step) -> list[dict[int, range]] | None:
    """What each result of a slicing step keeps of each axis."""
    shape, params = step.inputs[0].shape, step.params
    starts: Sequence[Sequence[Any]]
    if step.name == "slice":
        starts = [params["start_indices"]]
    elif step.name == "split":
        ends = [sum(params["sizes"][:index]) for index in range(len(step.outputs))]
        starts = [[end * (axis == params["axis"]) for axis in range(len(shape))] for end in ends]
    elif step.name == "dynamic_slice":
        known = [known_number(var) for var in step.inputs[1:]]
        if None in known:
            return None
        triples = zip(known, shape, step.output.shape, strict=True)
        starts = [[min(max(start or 0, 0), size - kept) for start, size, kept in triples]]
    else:
        return None
    strides = params.get("strides") or (1,) * len(shape)
    return [
        {
            axis: range(int(start), shape[axis], int(stride))[:size]
            for axis, (start, stride, size) in enumerate(zip(first, strides, y.shape, strict=True))
        }
        for first, y in zip(starts, step.outputs, strict=True)
    ]


def slices(nodes: Nodes, step: Step) -> bool:
    x, is_first = step.inputs[0], nodes.reading.first_kinds
    if step.name == "unstack" and not is_first:
        axis = step.params["axis"]
        for index, result in enumerate(step.outputs):
            part = stand_in([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
            give_slice(nodes, x, part, {axis: range(index, index + 1)}, "split")
            place_moved(nodes, part, result, {a: a - (a > axis) for a in long_axes(part)})
        return True
    if (kept := kept_by(step)) is None:
        return False
    for result, places in zip(step.outputs, kept, strict=True):
        give_slice(
            nodes, x, result, places, "slice" if is_first or step.name != "split" else "split"
        )
    return True
