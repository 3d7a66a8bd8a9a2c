"""The passes that give attention and the updates of caches to kernels, in their order."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxquant._rewriting.attention.replacing import ATTENTION, replace_attention
from jaxquant._rewriting.gelu import replace_erfc
from jaxquant._rewriting.program import Program, has_sizes
from jaxquant._rewriting.rotary import store_angles
from jaxquant._rewriting.writes.one_hot import replace_one_hot_updates
from jaxquant._rewriting.writes.scans import with_whole_stacks
from jaxquant._rewriting.writes.spellings import WRITE, origin_of, write_of
from jaxquant._rewriting.writes.stacks import merge_writes_into
from jaxquant._tracing.program import Equation

# A program that some pass changes has all the primitives of one of these sets.
_TRIGGERS = ({"dot_general", "exp"}, {"dynamic_update_slice"}, {"scatter"}, {"eq", "iota"})


def rewrite(program: Program) -> None:
    """Changes the equations of a program, but not those in the bodies of its control flow."""
    program.replace({})  # This drops the equations that nothing needs.
    if not all(has_sizes(var) for eqn in program.eqns for var in (*eqn.inputs, *eqn.outputs)):
        return
    replace_one_hot_updates(program)
    scans = (eqn for eqn in program.eqns if eqn.name == "scan" and may_change(eqn.params))
    program.replace({eqn: with_whole_stacks(eqn, rewrite) for eqn in scans})
    inputs = {var for var in program.inputs if var.varies}
    stacks = {origin_of(eqn.inputs[0]) for eqn in program.eqns if _joins_parts(eqn)}
    for stack in (var for var in program.inputs if var in stacks and var.varies):
        merge_writes_into(stack, program)
    program.replace(
        {
            eqn: [write.equation(eqn.inputs[0], eqn.output)]
            for eqn in program.eqns
            if eqn.name != WRITE and (write := write_of(eqn)) and origin_of(eqn.output) in inputs
        }
    )
    replace_attention(program)
    if any(eqn.name in (ATTENTION, "jaxquant_attention") for eqn in program.eqns):
        store_angles(program)
        replace_erfc(program)


def _joins_parts(eqn: Equation) -> bool:
    """Returns whether an equation may put updated parts of its first operand's origin together."""
    if eqn.name not in ("concatenate", "stack", "dynamic_update_slice", "scatter"):
        return False
    return any(origin_of(var) is origin_of(eqn.inputs[0]) for var in eqn.inputs[1:])


def may_change(holder: Any) -> bool:
    """Returns whether `rewrite` might change a jaxpr in a pytree, or one nested in such a jaxpr."""
    names = set(_primitives_in(holder))
    return any(trigger <= names for trigger in _TRIGGERS)


def _primitives_in(holder: Any) -> Iterator[str]:
    for jaxpr in jax.tree.leaves(holder):
        for eqn in getattr(jaxpr, "eqns", ()):
            yield eqn.primitive.name
            yield from _primitives_in(list(eqn.params.values()))
