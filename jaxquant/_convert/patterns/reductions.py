"""Sums, means, extremes and their places, over axes."""

import numpy as np

from jaxquant._convert.nodes import Node
from jaxquant._convert.patterns.epilogue import Epilogue
from jaxquant._convert.placing import Layout, Nodes
from jaxquant._tracing.primitives import REDUCTIONS
from jaxquant._tracing.probing import divides_by
from jaxquant._tracing.program import Step


def _reduced(nodes: Nodes, step: Step, layout: Layout) -> tuple[Node, tuple[int, ...], Layout]:
    """The tensor, its axes that go, and the layout of the result."""
    x, reduced = step.inputs[0], step.params["axes"]
    axes = tuple(i for i, group in enumerate(layout) if set(group) & set(reduced))
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    left = [tuple(map(kept.index, group)) for i, group in enumerate(layout) if i not in axes]
    return nodes.arrange(x, layout), axes, left


def reduction(nodes: Nodes, step: Step) -> bool:
    if step.name not in REDUCTIONS or (step.name == "reduce_min" and nodes.reading.first_kinds):
        return False
    x = step.inputs[0]
    tensor, axes, left = _reduced(nodes, step, nodes.layout(x))
    epilogue, kind = Epilogue(nodes, step.output, left), step.name.removeprefix("reduce_")
    after = epilogue.next_step()
    if kind == "sum" and after and divides_by(after, epilogue.result, x.size // step.output.size):
        epilogue.take(after)
        kind = "mean"
    if axes:
        epilogue.give(kind, [tensor], axis=axes, keepdims=False)
    else:
        epilogue.give("reshape", [tensor], shape=(-1, *tensor.shape[1:]))
    return True


def place_of_extreme(nodes: Nodes, step: Step) -> bool:
    if step.name not in ("argmax", "argmin") or step.output.dtype != np.int32:
        return False
    tensor, axes, left = _reduced(nodes, step, nodes.layout(step.inputs[0], step.params["axes"]))
    nodes.give(step.output, left, step.name, [tensor], axis=axes).dtype = np.int32
    return True
