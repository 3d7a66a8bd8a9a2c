"""This module matches padding with a constant."""

from jaxquant._convert.match.builder import Nodes
from jaxquant._convert.match.patterns.masks.fill_values import LEAST_FILL, LEAST_POSITIVE_FILL
from jaxquant._convert.match.patterns.movement import give_pad, widths_of
from jaxquant._tracing.primitives import last_moved
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Equation

_MAXIMA = ("reduce_window_max", "reduce_max")


def pad(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name != "pad" or (widths := widths_of(eqn)) is None:
        return False
    x, value = eqn.inputs[0], known_number(eqn.inputs[1])
    if not value:
        give_pad(nodes, x, eqn.output, widths)
        return True
    after = last_moved(eqn.output)[0].sole_user
    # The lowest code serves a maximum as well as any huge negative number does.
    is_ignored = value <= -LEAST_FILL and after is not None and after.name in _MAXIMA
    if not (is_ignored or -LEAST_FILL < value < LEAST_POSITIVE_FILL):
        return False
    node = give_pad(nodes, x, eqn.output, widths, value=max(value, -(2.0**100)))
    if not is_ignored:  # The input's range may not include the padding value.
        node.inputs = [nodes.add("requantize", node.inputs, node.inputs[0].shape)]
    return True
