"""This module matches dropout and added noise, which only `simulate` meets.

The scales were chosen without them. So such a node takes the parameters of its input, widened by
its gain, and every element that is kept has the code that it has in the converted model.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._convert.match.as_written import AsWritten, compute_in_float
from jaxquant._convert.match.builder import Nodes, Place, plain_layout
from jaxquant._convert.nodes import Node, Read
from jaxquant._tracing.noise import NOISY_PRIMITIVES
from jaxquant._tracing.program import Equation, Var


def dropout(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name not in NOISY_PRIMITIVES:
        return False
    place = nodes.locate(eqn.inputs[0])
    nodes.place(eqn.output, add_dropout(nodes, eqn, place), plain_layout(place.order))
    return True


@dataclasses.dataclass(frozen=True)
class _AroundOffset:
    """Applies a dropout to a tensor without the offset that its layer has already added."""

    eqns: AsWritten

    def __call__(self, constants: Sequence[Any], tensors: Sequence[jax.Array]) -> jax.Array:
        (*others, offset), (x, *noise) = constants, tensors
        offset = jax.lax.broadcast_to_rank(offset, x.ndim)
        return self.eqns(others, [x - offset, *noise]) + offset


def add_dropout(
    nodes: Nodes, eqn: Equation, x: Place, offset: Callable[[Read], Any] = lambda _: 0.0
) -> Node:
    """Adds a dropout node. `x` already includes `offset`, which `fn` adds after the dropout."""
    noise = {var: nodes.locate(var) for var in eqn.inputs[1:] if var.varies}
    constants = [var for var in eqn.inputs if not var.varies]
    node = nodes.add("float", [], x.node.shape)
    sources: dict[Var, Place | Node] = {eqn.inputs[0]: x, **noise}
    compute_in_float(node, sources, constants, [(eqn.output, x.order, node.shape)])
    node.options = {"function": _AroundOffset(node.options["function"])}
    node.constants = lambda read: {"constants": [*map(read, constants), jnp.asarray(offset(read))]}
    node.name, node.numbered_as, node.has_scale, node.dropout = "dropout_#", None, False, eqn
    return node
