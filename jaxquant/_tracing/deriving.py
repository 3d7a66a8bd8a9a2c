"""New values, made of those of a traced function, which stays as it is."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._tracing.program import Step, Var, inline, new_step


def jaxpr_of(function: Callable[..., Any], operands: Iterable[Var]) -> Any:
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))


def derive(function: Callable[..., jax.Array], *operands: Var) -> Var:
    return inline(jaxpr_of(function, operands), operands)[1][0]


def filled(var: Var, number: float) -> Var:
    """A constant of the shape and the dtype of `var`."""
    return derive(lambda: jnp.full(var.shape, number, var.dtype))


def copy_of(var: Var) -> Var:
    """The same value, with users of its own."""
    return new_step(jax.lax.copy_p, {}, [var], [var]).output


def replayed(steps: Iterable[Step], replacements: dict[Var, Var]) -> dict[Var, Var]:
    """What the values of these steps become, once some are replaced."""
    found = dict(replacements)
    for step in sorted(steps, key=lambda step: step.index):
        if step.output not in found:
            inputs = [found.get(var, var) for var in step.inputs]
            again = new_step(step.primitive, step.params, inputs, step.outputs)
            found.update(zip(step.outputs, again.outputs, strict=True))
    return found
