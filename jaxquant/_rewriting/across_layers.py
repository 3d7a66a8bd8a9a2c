"""Gives attention to its kernel where the layers of a Model compute it in float, one at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant._rewriting.attention.replacing import replace_attention
from jaxquant._rewriting.program import Program, calling
from jaxquant._tracing.program import Equation, Var, bind


def with_attention_kernel(
    run: Callable[..., list[jax.Array]], xs: list[jax.Array]
) -> list[jax.Array]:
    """Returns `run(xs)`. Attention is recognised through the barriers between its layers."""
    if not all(isinstance(size, int) for x in xs for size in x.shape):
        return run(xs)
    jaxpr = jax.make_jaxpr(run)(xs)
    inputs = [Var(aval.shape, aval.dtype, varies=True, aval=aval) for aval in jaxpr.in_avals]
    program = Program.of(jaxpr, inputs)
    barriers = (eqn for eqn in program.eqns if eqn.name == "optimization_barrier")
    program.replace({eqn: _as_copies(eqn) for eqn in barriers})
    replace_attention(program)
    values: dict[Var, Any] = dict(zip(inputs, xs, strict=True))
    for eqn in program.eqns:
        outputs = bind(eqn, *(values.get(var, var.value) for var in eqn.inputs))
        several = eqn.primitive.multiple_results
        values.update(zip(eqn.outputs, outputs if several else [outputs], strict=True))
    return [jax.numpy.asarray(values.get(var, var.value)) for var in program.results]


def _as_copies(barrier: Equation) -> Sequence[Equation]:
    """Returns a barrier for each operand, which the recogniser takes for a copy."""
    pairs = zip(barrier.inputs, barrier.outputs, strict=True)
    return [calling("copy", jax.lax.optimization_barrier, [x], y) for x, y in pairs]
