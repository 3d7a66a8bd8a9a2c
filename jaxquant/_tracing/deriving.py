"""Derives new tensors from those of a traced function, without changing that function."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._tracing.program import Equation, Var, inline, new_equation


def jaxpr_of(function: Callable[..., Any], operands: Iterable[Var]) -> Any:
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))


def derive(function: Callable[..., jax.Array], *operands: Var) -> Var:
    """Traces `function` on the operands, and returns its result as a new tensor."""
    return inline(jaxpr_of(function, operands), operands)[1][0]


def filled(var: Var, number: float) -> Var:
    """Returns a constant with the shape and dtype of `var`, filled with `number`."""
    return derive(lambda: jnp.full(var.shape, number, var.dtype))


def copy_of(var: Var) -> Var:
    """Returns a copy of `var`, which has its own list of users."""
    return new_equation(jax.lax.copy_p, {}, [var], [var]).output


def replayed(eqns: Iterable[Equation], replacements: dict[Var, Var]) -> dict[Var, Var]:
    """Rebuilds the equations with some tensors replaced, and maps old tensors to new ones."""
    found = dict(replacements)
    for eqn in sorted(eqns, key=lambda eqn: eqn.index):
        if eqn.output not in found:
            inputs = [found.get(var, var) for var in eqn.inputs]
            again = new_equation(eqn.primitive, eqn.params, inputs, eqn.outputs)
            found.update(zip(eqn.outputs, again.outputs, strict=True))
    return found
