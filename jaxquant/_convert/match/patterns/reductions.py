"""This module matches reductions over axes: sum, mean, max, min, argmax and argmin."""

import numpy as np

from jaxquant._convert.match.builder import Layout, Nodes
from jaxquant._convert.match.patterns.epilogue import Epilogue
from jaxquant._convert.nodes import Node
from jaxquant._tracing.primitives import REDUCTIONS
from jaxquant._tracing.probing import divides_by
from jaxquant._tracing.program import Equation


def _reduced(nodes: Nodes, eqn: Equation, layout: Layout) -> tuple[Node, tuple[int, ...], Layout]:
    """Returns the operand's node, the reduced axes of its tensor, and the layout of the result."""
    x, reduced = eqn.inputs[0], eqn.params["axes"]
    axes = tuple(i for i, group in enumerate(layout) if set(group) & set(reduced))
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    groups = [group for i, group in enumerate(layout) if i not in axes]
    return nodes.arrange(x, layout), axes, [tuple(map(kept.index, group)) for group in groups]


def reduction(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name not in REDUCTIONS:
        return False
    x = eqn.inputs[0]
    tensor, axes, layout = _reduced(nodes, eqn, nodes.layout(x))
    epilogue, kind = Epilogue(nodes, eqn.output, layout), eqn.name.removeprefix("reduce_")
    after = epilogue.next_equation()
    if kind == "sum" and after and divides_by(after, epilogue.result, x.size // eqn.output.size):
        epilogue.take(after)
        kind = "mean"
    if axes:
        epilogue.give(kind, [tensor], axis=axes, keepdims=False)
    else:
        epilogue.give("reshape", [tensor], shape=(-1, *tensor.shape[1:]))
    return True


def argmax_or_argmin(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name not in ("argmax", "argmin") or eqn.output.dtype != np.int32:
        return False
    tensor, axes, layout = _reduced(nodes, eqn, nodes.layout(eqn.inputs[0], eqn.params["axes"]))
    nodes.give(eqn.output, layout, eqn.name, [tensor], axis=axes).dtype = np.int32
    return True
