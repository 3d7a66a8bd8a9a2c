"""This module matches dense layers, convolutions, and products of two activations."""

import re
from collections.abc import Sequence
from typing import Any

from jaxquant._convert.match.builder import Layout, Nodes, laid_out, shape_in
from jaxquant._convert.match.patterns.epilogue import Epilogue
from jaxquant._convert.nodes import Node
from jaxquant._tracing.program import Equation, Var


def layer_name(path: str) -> str:
    """Returns the path of a layer's weights, without a last word that only says what they are."""
    return re.sub(r"^params/|[/.](kernel|weights?|w)$", "", path)


def _add_layer(
    epilogue: Epilogue, kind: str, x: Node, w: Var, w_layout: Layout, /, **options: object
) -> bool:
    """Adds a layer with weights, folds its epilogue into it, and names it after the weights."""
    epilogue.take_affine(epilogue.next_equation())
    node = epilogue.give(kind, [x], activation=epilogue.take_clamp(), **options)
    node.constants = lambda read: epilogue.folded(laid_out(read(w), w_layout, w), read)
    node.weights_shape, nodes, path = shape_in(w_layout, w), epilogue.nodes, w.weight or ""
    name = nodes.patterns.layer_name(path.removesuffix("/value") if path in nodes.boxed else path)
    node.name = name if any(map(str.isalpha, name)) else ""
    return True


def conv(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name != "conv_general_dilated" or eqn.inputs[1].varies:
        return False
    params, (x, w) = eqn.params, eqn.inputs
    padding = tuple((int(low), int(high)) for low, high in params["padding"])
    missing = 2 - len(padding)
    if missing not in (0, 1) or params["batch_group_count"] != 1:
        return False
    is_transposed = {*params["lhs_dilation"]} != {1}
    if is_transposed and {*params["window_strides"]} != {1}:
        return False
    if not is_transposed and min(map(min, padding)) < 0:
        return False

    def layout(first: Sequence[int], spatial: Sequence[int], last: Sequence[int]) -> Layout:
        groups: Layout = [()] * missing
        return [*((a,) for a in first), *groups, *((a,) for a in (*spatial, *last))]

    x_spec, w_spec, y_spec = params["dimension_numbers"]
    strides = params["lhs_dilation" if is_transposed else "window_strides"]
    return _add_layer(
        Epilogue(nodes, eqn.output, layout(y_spec[:1], y_spec[2:], y_spec[1:2])),
        "conv_transpose" if is_transposed else "conv",
        nodes.arrange(x, layout(x_spec[:1], x_spec[2:], x_spec[1:2])),
        w,
        layout((), w_spec[2:], w_spec[1::-1]),
        strides=(1,) * missing + tuple(map(int, strides)),
        dilation=(1,) * missing + tuple(map(int, params["rhs_dilation"])),
        padding=((0, 0),) * missing + padding,
        groups=int(params["feature_group_count"]),
    )


def _axes(eqn: Equation) -> tuple[Any, Any, Any, list[dict[int, int]]]:
    """Returns the contracted, batch and free axes of each operand of a `dot_general`.

    The fourth item maps each operand's free axes to their positions in the result.
    """
    contracted, batch = (list(map(tuple, pair)) for pair in eqn.params["dimension_numbers"])
    free = [
        tuple(a for a in range(len(var.shape)) if a not in contracted[i] + batch[i])
        for i, var in enumerate(eqn.inputs)
    ]
    result_axes = iter(range(len(batch[0]), len(eqn.output.shape)))
    return contracted, batch, free, [{axis: next(result_axes) for axis in axes} for axes in free]


def matmul(nodes: Nodes, eqn: Equation) -> bool:
    """Matches any `dot_general` as a product of two tensors, of which one may be a constant."""
    if eqn.name != "dot_general":
        return False
    contracted, batch, free, in_result = _axes(eqn)
    layouts = [(), batch[0], free[0], contracted[0]], [(), batch[1], contracted[1], free[1]]
    inputs = list(map(nodes.arrange, eqn.inputs, layouts))
    layout = [(), tuple(range(len(batch[0]))), *(tuple(axes.values()) for axes in in_result)]
    nodes.give(eqn.output, layout, "matmul", inputs)
    return True


def product(nodes: Nodes, eqn: Equation) -> bool:
    """Matches a `dot_general`, as a matmul if both operands vary, or else as a dense layer."""
    if eqn.name != "dot_general":
        return False
    if all(var.varies for var in eqn.inputs):
        return matmul(nodes, eqn)
    contracted, batch, free, in_result = _axes(eqn)
    x_index, w_index = (1, 0) if eqn.inputs[1].varies else (0, 1)
    x, w = eqn.inputs[x_index], eqn.inputs[w_index]
    if any(x.shape[axis] != 1 for axis in batch[x_index]):
        return False
    order = nodes.locate(x).order
    rows = [axis for axis in order if axis in free[x_index]]
    depth = tuple(axis for axis in order if axis in contracted[x_index])
    w_depth = tuple(contracted[w_index][contracted[x_index].index(axis)] for axis in depth)
    columns = tuple(in_result[w_index].values())
    layout = [(), *((in_result[x_index][axis],) for axis in rows), columns]
    epilogue = Epilogue(nodes, eqn.output, layout)
    tensor = nodes.arrange(x, [(), *((axis,) for axis in rows), depth])
    return _add_layer(epilogue, "dense", tensor, w, [w_depth, free[w_index]], flattens=False)
