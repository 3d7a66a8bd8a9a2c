"""Sums, means, extremes and their places, over axes."""

import numpy as np

from jaxquant._convert.match.builder import Layout, Nodes
from jaxquant._convert.match.patterns.epilogue import Epilogue
from jaxquant._convert.nodes import Node
from jaxquant._tracing.primitives import REDUCTIONS
from jaxquant._tracing.probing import divides_by
from jaxquant._tracing.program import Equation


def _reduced(nodes: Nodes, eqn: Equation, layout: Layout) -> tuple[Node, tuple[int, ...], Layout]:
    """The tensor, its axes that go, and the layout of the result."""
    x, reduced = eqn.inputs[0], eqn.params["axes"]
    axes = tuple(i for i, group in enumerate(layout) if set(group) & set(reduced))
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    left = [tuple(map(kept.index, group)) for i, group in enumerate(layout) if i not in axes]
    return nodes.arrange(x, layout), axes, left


def reduction(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name not in REDUCTIONS:
        return False
    x = eqn.inputs[0]
    tensor, axes, left = _reduced(nodes, eqn, nodes.layout(x))
    epilogue, kind = Epilogue(nodes, eqn.output, left), eqn.name.removeprefix("reduce_")
    after = epilogue.next_equation()
    if kind == "sum" and after and divides_by(after, epilogue.result, x.size // eqn.output.size):
        epilogue.take(after)
        kind = "mean"
    if axes:
        epilogue.give(kind, [tensor], axis=axes, keepdims=False)
    else:
        epilogue.give("reshape", [tensor], shape=(-1, *tensor.shape[1:]))
    return True


def place_of_extreme(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name not in ("argmax", "argmin") or eqn.output.dtype != np.int32:
        return False
    tensor, axes, left = _reduced(nodes, eqn, nodes.layout(eqn.inputs[0], eqn.params["axes"]))
    nodes.give(eqn.output, left, eqn.name, [tensor], axis=axes).dtype = np.int32
    return True
