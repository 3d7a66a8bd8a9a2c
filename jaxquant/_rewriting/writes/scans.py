"""Lets a scan over a stack of caches read and write that stack in place, instead of its slices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxquant._rewriting.attention.replacing import keys_and_values
from jaxquant._rewriting.program import Program, copying
from jaxquant._rewriting.writes.spellings import is_writable, origin_of
from jaxquant._tracing.primitives import scan_counts
from jaxquant._tracing.program import PLAIN_CALLS, Equation, Var, inline


def with_whole_stacks(eqn: Equation, rewrite: Callable[[Program], None]) -> list[Equation]:
    """Returns a scan that carries the stacks that it updates, and indexes those that it attends to.

    `rewrite` is applied to a copy of the body, which shows what that does with each stack.
    """
    body, (whole, carried) = eqn.params["jaxpr"], scan_counts(eqn)
    first = whole + carried
    if not all(isinstance(x, jax.core.ShapedArray) for x in body.in_avals):
        return [eqn]
    stacks = [i for i, x in enumerate(eqn.inputs) if i >= first and x.varies and is_writable(x)]
    # The new scan is traced on plain arrays, which know nothing of meshes or of references.
    if not stacks or eqn.has_effects or not all(x.sharding.mesh.empty for x in body.in_avals):
        return [eqn]
    inputs = [
        Var(
            aval.shape, aval.dtype, varies=var.varies or i >= whole > i - carried, weight=var.weight
        )
        for i, (aval, var) in enumerate(zip(body.in_avals, eqn.inputs, strict=True))
    ]
    rewrite(program := Program.of(body, inputs))
    updated: dict[int, int] = {}  # the position of each updated stack among the results
    for j, var in list(enumerate(program.results))[carried:]:
        for i in stacks:
            is_alike = (var.shape, var.dtype) == (inputs[i].shape, inputs[i].dtype)
            if is_alike and origin_of(var) is inputs[i] and var is not inputs[i]:
                updated.setdefault(i, j)
    attended = {origin_of(var) for own in program.eqns for var in keys_and_values(own)}
    indexed = [i for i in stacks if i in updated or inputs[i] in attended]
    if not indexed:
        return [eqn]

    def scan(*operands: Any) -> list[Any]:
        def step(state: Any, sliced: Any) -> Any:
            (carry, held), (index, slices) = state, sliced
            slices = slices | {
                i: jax.lax.dynamic_index_in_dim(held.get(i, operands[i]), index, keepdims=False)
                for i in indexed
            }
            results = jaxpr_as_fun(body)(
                *operands[:whole], *carry, *map(slices.get, sorted(slices))
            )
            held = {
                i: jax.lax.dynamic_update_index_in_dim(held[i], results[j], index, 0)
                for i, j in updated.items()
            }
            others = {
                j: y for j, y in enumerate(results) if j >= carried and j not in updated.values()
            }
            return (results[:carried], held), others

        start = list(operands[whole:first]), {i: operands[i] for i in updated}
        xs = {i: x for i, x in enumerate(operands) if i >= first and i not in indexed}
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        indices = jnp.arange(eqn.params["length"], dtype=np.int32)
        (carry, held), ys = jax.lax.scan(step, start, (indices, xs), **options)
        ys |= {j: held[i] for i, j in updated.items()}
        return [*carry, *map(ys.get, sorted(ys))]

    described = (jax.ShapeDtypeStruct(var.shape, var.dtype) for var in eqn.inputs)
    eqns, outputs = inline(jax.make_jaxpr(scan)(*described), eqn.inputs, PLAIN_CALLS)
    return [*eqns, *(copying(new, old) for new, old in zip(outputs, eqn.outputs, strict=True))]
