"""Steps that move data."""

from typing import Any

from jaxquant._convert.nodes import Nodes, plain_layout
from jaxquant._tracing.primitives import is_reshape, long_axes, moved_axes
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Step


def view(nodes: Nodes, step: Step) -> bool:
    x, result = step.inputs[0], step.output
    if (moved := moved_axes(step)) is not None:
        node, order = nodes.locate(x)
        nodes.place(result, node, plain_layout(moved[axis] for axis in order))
    elif is_reshape(step):
        nodes.place(result, nodes.in_order(x, long_axes(x)), plain_layout(long_axes(result)))
    else:
        return False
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
    if step.name != "concatenate" or not all(var.varies and var.size for var in step.inputs):
        return False
    axis = step.params["dimension"]
    layout = nodes.layout(max(step.inputs, key=lambda var: var.size), [axis])
    inputs = [nodes.arrange(var, layout) for var in step.inputs]
    nodes.give(step.output, layout, "concatenate", inputs, axis=layout.index((axis,)))
    return True


def pad(nodes: Nodes, step: Step) -> bool:
    if step.name != "pad" or known_number(step.inputs[1]) != 0:
        return False
    x, triples = step.inputs[0], [tuple(map(int, t)) for t in step.params["padding_config"]]
    if any(min(triple) < 0 or triple[2] for triple in triples):
        return False
    layout = nodes.layout(x, [axis for axis, triple in enumerate(triples) if any(triple)])
    widths = tuple(triples[group[0]][:2] if group else (0, 0) for group in layout)
    nodes.give(step.output, layout, "pad", [nodes.arrange(x, layout)], widths=widths)
    return True


def slices(nodes: Nodes, step: Step) -> bool:
    x, params, rank = step.inputs[0], step.params, len(step.inputs[0].shape)
    strides = params.get("strides") or (1,) * rank
    if step.name == "slice":
        starts = [params["start_indices"]]
    elif step.name == "split":
        ends = [sum(params["sizes"][:index]) for index in range(len(step.outputs))]
        starts = [[end * (axis == params["axis"]) for axis in range(rank)] for end in ends]
    elif step.name == "dynamic_slice":
        known = [known_number(var) for var in step.inputs[1:]]
        if None in known:
            return False
        triples = zip(known, x.shape, step.output.shape, strict=True)
        starts = [[min(max(start or 0, 0), size - kept) for start, size, kept in triples]]
    else:
        return False
    layout = nodes.layout(x)
    for result, start in zip(step.outputs, starts, strict=True):
        bounds: list[Any] = [(None, None, 1)] * len(layout)
        for place, group in enumerate(layout):
            for axis in group:
                first, stride = int(start[axis]), int(strides[axis])
                last = first + (result.shape[axis] - 1) * stride
                bounds[place] = (first, last + 1, stride)
        node = nodes.give(result, layout, "slice", [nodes.arrange(x, layout)], bounds=tuple(bounds))
        node.options["shape"] = (-1, *node.shape[1:])
    return True
