"""Dropout and added noise, which only `simulate` meets.

The scales were chosen without them. So such a node takes the parameters of its input, widened by
its gain, and every element that is kept has the code that it has in the converted model.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._convert.float_steps import FloatSteps, compute_in_float
from jaxquant._convert.nodes import Node, Read
from jaxquant._convert.placing import Nodes, Place, plain_layout
from jaxquant._tracing.noise import NOISY_STEPS
from jaxquant._tracing.program import Step, Var


def dropout(nodes: Nodes, step: Step) -> bool:
    if step.name not in NOISY_STEPS:
        return False
    place = nodes.locate(step.inputs[0])
    nodes.place(step.output, add_dropout(nodes, step, place), plain_layout(place.order))
    return True


@dataclasses.dataclass(frozen=True)
class _AroundOffset:
    steps: FloatSteps

    def __call__(self, constants: Sequence[Any], tensors: Sequence[jax.Array]) -> jax.Array:
        (*others, offset), (x, *noise) = constants, tensors
        offset = jax.lax.broadcast_to_rank(offset, x.ndim)
        return self.steps(others, [x - offset, *noise]) + offset


def add_dropout(
    nodes: Nodes, step: Step, x: Place, offset: Callable[[Read], Any] = lambda _: 0.0
) -> Node:
    """`offset` is what `x` holds already, although `fn` adds it only after the dropout."""
    noise = {var: nodes.locate(var) for var in step.inputs[1:] if var.varies}
    constants = [var for var in step.inputs if not var.varies]
    node = nodes.add("float", [], x.node.shape)
    sources: dict[Var, Place | Node] = {step.inputs[0]: x, **noise}
    compute_in_float(node, sources, constants, [(step.output, x.order, node.shape)])
    node.options = {"function": _AroundOffset(node.options["function"])}
    node.constants = lambda read: {"constants": [*map(read, constants), jnp.asarray(offset(read))]}
    node.name, node.first_name, node.has_scale, node.dropout = "dropout_#", None, False, step
    return node
