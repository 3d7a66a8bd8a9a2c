"""Computes the exact GELU before a product by `erf`, which takes XLA a third of `erfc`'s time."""

import jax

from jaxquant._rewriting.program import Program, calling, keeps_elements
from jaxquant._tracing.program import Var


def replace_erfc(program: Program) -> None:
    """The two differ by 1e-7 of the input, and only far below zero, which a product rounds away."""
    found = (eqn for eqn in program.eqns if eqn.name == "erfc" and eqn.output.dtype.itemsize == 4)
    program.replace(
        {
            eqn: [calling("erfc", lambda x: 1 - jax.lax.erf(x), eqn.inputs, eqn.output)]
            for eqn in found
            if _only_multiplies_weights(eqn.output)
        }
    )


def _only_multiplies_weights(var: Var) -> bool:
    while (eqn := var.sole_user) and (eqn.name == "mul" or keeps_elements(eqn)):
        var = eqn.output
    return (
        eqn is not None
        and eqn.name == "dot_general"
        and len(eqn.varying) == 1
        and var.varies
        and eqn.output.weight is not None
    )
