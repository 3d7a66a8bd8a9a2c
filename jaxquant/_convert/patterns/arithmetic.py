"""Sums, differences and products of elements."""

from jaxquant._convert.nodes import Nodes, plain_layout
from jaxquant._convert.patterns.epilogue import Epilogue
from jaxquant._tracing.primitives import long_axes
from jaxquant._tracing.program import Step

_ARITHMETIC = {"add": "add", "add_any": "add", "sub": "subtract", "mul": "multiply"}


def arithmetic(nodes: Nodes, step: Step) -> bool:
    if step.name not in _ARITHMETIC:
        return False
    whole = [var for var in step.varying if var.shape == step.output.shape]
    layout = nodes.layout(whole[0]) if whole else plain_layout(long_axes(step.output))
    inputs = [nodes.arrange(var, layout) for var in step.inputs]
    epilogue = Epilogue(nodes, step.output, layout)
    epilogue.give(_ARITHMETIC[step.name], inputs, activation=epilogue.take_clamp())
    return True
