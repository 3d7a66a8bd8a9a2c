"""This module matches elementwise add, subtract, multiply, maximum and minimum."""

from jaxquant._convert.match.builder import Layout, Nodes, plain_layout
from jaxquant._convert.match.patterns.epilogue import Epilogue
from jaxquant._convert.nodes import Node
from jaxquant._tracing.primitives import long_axes
from jaxquant._tracing.program import Equation

_ARITHMETIC = {"add": "add", "add_any": "add", "sub": "subtract", "mul": "multiply"}
_EXTREMES = {"max": "maximum", "min": "minimum"}


def _operands(nodes: Nodes, eqn: Equation) -> tuple[Layout, list[Node]]:
    full_size = [var for var in eqn.varying if var.shape == eqn.output.shape]
    layout = nodes.layout(full_size[0]) if full_size else plain_layout(long_axes(eqn.output))
    return layout, [nodes.arrange(var, layout) for var in eqn.inputs]


def arithmetic(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name not in _ARITHMETIC:
        return False
    layout, inputs = _operands(nodes, eqn)
    epilogue = Epilogue(nodes, eqn.output, layout)
    epilogue.give(_ARITHMETIC[eqn.name], inputs, activation=epilogue.take_clamp())
    return True


def extreme(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name not in _EXTREMES:
        return False
    layout, inputs = _operands(nodes, eqn)
    nodes.give(eqn.output, layout, _EXTREMES[eqn.name], inputs)
    return True
