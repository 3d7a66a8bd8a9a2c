"""Computes the exact GELU before a product by `erf`, which takes XLA a third of `erfc`'s time."""

import jax

from jaxquant._rewriting.program import Program, calling, keeps_elements
from jaxquant._tracing.program import Var


def replace_erfc(program: Program) -> None:
    """Replaces `erfc(x)` with `1 - erf(x)` where the result only multiplies packed weights.

    The two differ by about 1e-7, which is lost when the product rounds its input to 8 bits.
    """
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
