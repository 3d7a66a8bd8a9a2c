"""Rules for sums and products of elements, pools, reductions, and steps that move data."""

import math
from typing import Any

from jaxquant._model.analysis.ending import Ending
from jaxquant._model.analysis.nodes import Layout, Nodes, plain_layout
from jaxquant._model.analysis.primitives import is_reshape, long_axes, moved_axes
from jaxquant._model.analysis.probing import known_number
from jaxquant._model.analysis.program import Step, Var

_ARITHMETIC = {"add": "add", "add_any": "add", "sub": "subtract", "mul": "multiply"}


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
    nodes.give(step.output, layout, "stop_gradient", [nodes.arrange(step.inputs[0], layout)])
    return True


def arithmetic(nodes: Nodes, step: Step) -> bool:
    if step.name not in _ARITHMETIC:
        return False
    whole = [var for var in step.varying if var.shape == step.output.shape]
    layout = nodes.layout(whole[0]) if whole else plain_layout(long_axes(step.output))
    inputs = [nodes.arrange(var, layout) for var in step.inputs]
    ending = Ending(nodes, step.output, layout)
    ending.give(_ARITHMETIC[step.name], inputs, activation=ending.take_clamp())
    return True


def _divides_by(step: Step | None, total: Var, count: int) -> bool:
    if step is None or step.name not in ("div", "mul") or step.output.shape != total.shape:
        return False
    other = step.inputs[1] if step.name == "div" or step.inputs[0] is total else step.inputs[0]
    wanted = count if step.name == "div" else 1 / count
    return math.isclose(known_number(other) or 0, wanted, rel_tol=1e-6)


def reduction(nodes: Nodes, step: Step) -> bool:
    if step.name not in ("reduce_sum", "reduce_max"):
        return False
    x, reduced = step.inputs[0], step.params["axes"]
    layout = nodes.layout(x)
    tensor = nodes.arrange(x, layout)
    axes = tuple(i for i, group in enumerate(layout) if set(group) & set(reduced))
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    left = [tuple(map(kept.index, group)) for i, group in enumerate(layout) if i not in axes]
    ending, kind = Ending(nodes, step.output, left), step.name.removeprefix("reduce_")
    after = ending.next_step()
    if kind == "sum" and after and _divides_by(after, ending.result, x.size // step.output.size):
        ending.take(after)
        kind = "mean"
    if axes:
        ending.give(kind, [tensor], axis=axes, keepdims=False)
    else:
        ending.give("reshape", [tensor], shape=(-1, *tensor.shape[1:]))
    return True


def _window(step: Step) -> dict[int, Any]:
    """The size, stride, padding and extent along each axis that the window acts on."""
    names = ("window_dimensions", "window_strides", "padding")
    triples = zip(*(step.params[name] for name in names), step.inputs[0].shape, strict=True)
    return {
        axis: (int(size), int(stride), tuple(map(int, padding)), extent)
        for axis, (size, stride, padding, extent) in enumerate(triples)
        if (size, stride, *padding) != (1, 1, 0, 0)
    }


def _counts_pixels(step: Step | None, pooling: Step) -> bool:
    """Whether it divides by the same pooling of ones."""
    source = step.inputs[1].source if step is not None and step.name == "div" else None
    while source is not None and source.name == "broadcast_in_dim":
        source = source.inputs[0].source
    return (
        source is not None
        and source.name == pooling.name
        and known_number(source.inputs[0]) == 1
        and list(_window(source).values()) == list(_window(pooling).values())
    )


def pool(nodes: Nodes, step: Step) -> bool:
    if step.name not in ("reduce_window_max", "reduce_window_sum"):
        return False
    x, window = step.inputs[0], _window(step)
    if len(window) > 2 or {*step.params["base_dilation"], *step.params["window_dilation"]} != {1}:
        return False
    if not all(0 <= pad < size for size, _, padding, _ in window.values() for pad in padding):
        return False
    total, area = step.output, math.prod(size for size, *_ in window.values())
    while (after := total.sole_user) and moved_axes(after) is not None:
        total = after.output
    counts_padding = _divides_by(after, total, area)
    if step.name == "reduce_window_sum" and not (counts_padding or _counts_pixels(after, step)):
        return False

    layout = nodes.layout(x, window)
    if len(layout) != 4 or not window.keys() <= {*layout[1], *layout[2]}:
        spatial: Layout = [(), (), *(group for group in layout if set(group) & window.keys())]
        layout = [(), *spatial[-2:], tuple(a for a in nodes.locate(x).order if a not in window)]
    options = [window.get(next(iter(group), -1), (1, 1, (0, 0), 1)) for group in layout[1:3]]
    sizes, strides, padding, _ = zip(*options, strict=True)
    images, ending = nodes.arrange(x, layout), Ending(nodes, step.output, layout)
    kind = "max_pool" if step.name == "reduce_window_max" else "avg_pool"
    if kind == "avg_pool" and after is not None:
        ending.next_step()
        ending.take(after)
        if counts_padding and any(map(any, padding)):
            widths = ((0, 0), *padding, (0, 0))
            shape = tuple(n + sum(pair) for n, pair in zip(images.shape, widths, strict=True))
            images, padding = nodes.add("pad", [images], shape, widths=widths), ((0, 0),) * 2
    ending.give(kind, [images], window=sizes, strides=strides, padding=padding)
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
