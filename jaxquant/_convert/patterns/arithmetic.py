"""Sums, differences, products and extremes of elements."""

from jaxquant._convert.nodes import Node
from jaxquant._convert.patterns.epilogue import Epilogue
from jaxquant._convert.placing import Layout, Nodes, plain_layout
from jaxquant._tracing.primitives import long_axes
from jaxquant._tracing.program import Step

_ARITHMETIC = {"add": "add", "add_any": "add", "sub": "subtract", "mul": "multiply"}
_EXTREMES = {"max": "maximum", "min": "minimum"}


def _operands(nodes: Nodes, step: Step) -> tuple[Layout, list[Node]]:
    whole = [var for var in step.varying if var.shape == step.output.shape]
    layout = nodes.layout(whole[0]) if whole else plain_layout(long_axes(step.output))
    return layout, [nodes.arrange(var, layout) for var in step.inputs]


def arithmetic(nodes: Nodes, step: Step) -> bool:
    if step.name not in _ARITHMETIC:
        return False
    layout, inputs = _operands(nodes, step)
    epilogue = Epilogue(nodes, step.output, layout)
    epilogue.give(_ARITHMETIC[step.name], inputs, activation=epilogue.take_clamp())
    return True


def extreme(nodes: Nodes, step: Step) -> bool:
    if step.name not in _EXTREMES:
        return False
    layout, inputs = _operands(nodes, step)
    nodes.give(step.output, layout, _EXTREMES[step.name], inputs)
    return True
