"""Sums, means and maxima over axes."""

from jaxquant._convert.nodes import Nodes
from jaxquant._convert.patterns.epilogue import Epilogue
from jaxquant._tracing.probing import divides_by
from jaxquant._tracing.program import Step


def reduction(nodes: Nodes, step: Step) -> bool:
    if step.name not in ("reduce_sum", "reduce_max"):
        return False
    x, reduced = step.inputs[0], step.params["axes"]
    layout = nodes.layout(x)
    tensor = nodes.arrange(x, layout)
    axes = tuple(i for i, group in enumerate(layout) if set(group) & set(reduced))
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    left = [tuple(map(kept.index, group)) for i, group in enumerate(layout) if i not in axes]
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
