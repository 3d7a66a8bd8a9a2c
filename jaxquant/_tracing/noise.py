"""Finds the noise that a function draws or is given for each example, and its dropouts."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._runtime.sharding import with_rows_like
from jaxquant._tracing.functions import Call, Program, trace
from jaxquant._tracing.primitives import COMPARISONS, is_affine, unbroadcast
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Equation, Var, equations_to, evaluate
from jaxquant._tracing.routine import Routine, operands_of

DROPOUT, ADDED_NOISE = NOISY_PRIMITIVES = "dropout", "added_noise"


class _MergedPrimitive(NamedTuple):
    """A stand-in for a primitive, which runs all the equations of one dropout."""

    name: str
    routine: Routine
    multiple_results: bool = False

    def bind(self, *operands: Any) -> Any:
        return self.routine(operands)[0]

    def get_bind_params(self, params: Any) -> Any:
        return params


class _Sources:
    """The constants of a program that come from a random key or from the further arguments."""

    def __init__(self, program: Program) -> None:
        self.random: set[Var] = set()
        self.extra = set(program.extras)
        for eqn in program.eqns:
            if not eqn.varying:
                if any(v in self.random or v.is_key for v in eqn.inputs):
                    self.random.update(eqn.outputs)
                if self.extra.intersection(eqn.inputs):
                    self.extra.update(eqn.outputs)
        self.uses = [
            (eqn, index)
            for eqn in program.eqns
            for index, var in enumerate(eqn.inputs)
            if eqn.varying and (var in self.random or var in self.extra)
        ]
        self.used = [eqn.inputs[index] for eqn, index in self.uses]


def draws_for_each_example(one: Program, two: Program) -> bool:
    """Returns whether the noise changes shape between the traces for one and two examples."""
    return [var.shape for var in _Sources(one).used] != [var.shape for var in _Sources(two).used]


def with_noise(call: Call, one: Program, two: Program | None) -> tuple[Program, list[Var]]:
    """Rewrites `one` so that each dropout is one equation, and returns it with the noise it reads.

    That noise is marked as varying, and its `value` holds what `fn` draws for each example of the
    real batch. `two` is the trace for two examples, if `fn` takes a batch.
    """
    sources, per_example = _Sources(one), []
    noise = {v: v for v in sources.random & sources.extra}  # maps to the tensor as it was drawn
    if two is not None and draws_for_each_example(one, two):
        whole = trace(call)
        values = dict(zip(whole.weights, map(jnp.asarray, call.arrays), strict=True))
        used_by_two, drawn = _Sources(two).used, _Sources(whole).used
        for (eqn, index), of_two, real in zip(sources.uses, used_by_two, drawn, strict=True):
            if (var := eqn.inputs[index]).shape != of_two.shape:
                axis = int(np.not_equal(var.shape, of_two.shape).argmax())
                shape = (*var.shape[:axis], call.batch, *var.shape[axis:])
                value = jnp.moveaxis(evaluate(real, values).reshape(shape), axis, 0)
                value = with_rows_like(value, jax.tree.leaves(call.x)[0])
                eqn.inputs[index] = new = Var(var.shape, var.dtype, value, True, users=[eqn])
                noise[new] = var
                per_example.append(new)

    replaced: dict[Equation, Equation | None] = {}
    for eqn in one.eqns:
        if group := _dropout(eqn, noise, sources):
            replaced |= dict.fromkeys(group) | {group[-1]: _merged(group, noise)}
    eqns = filter(None, (replaced.get(eqn, eqn) for eqn in one.eqns))
    return one._replace(eqns=list(eqns)), per_example


def _dropout(eqn: Equation, noise: dict[Var, Var], sources: _Sources) -> list[Equation]:
    """Returns `eqn` and any rescaling if it applies noise to one tensor, or else an empty list."""
    drawn = [noise[var] for var in eqn.inputs if var in noise]
    clean = [var for var in eqn.varying if var not in noise]
    if len(drawn) != 1 or len(clean) != 1 or not clean[0].is_float:
        return []
    if (x := clean[0]).shape != eqn.output.shape:
        return []
    if eqn.name in ("add", "sub") and (eqn.name == "add" or eqn.inputs[0] is x):
        return [eqn] if drawn[0] in sources.random else []
    is_masking = eqn.name == "select_n" and 0 in map(known_number, eqn.inputs[1:])
    if not (is_masking or eqn.name == "mul" or (eqn.name == "div" and eqn.inputs[0] is x)):
        return []
    rates = [
        number
        for earlier in equations_to(drawn)
        if earlier.name in COMPARISONS
        for number in map(known_number, earlier.inputs)
        if number is not None
    ]
    before, after = x.source if x.sole_user else None, eqn.output.sole_user
    if before and _is_rescaling(before, rates, sources):
        return [before, eqn]
    return [eqn, after] if after and _is_rescaling(after, rates, sources) else [eqn]


def _is_rescaling(eqn: Equation, rates: Sequence[float], sources: _Sources) -> bool:
    """Returns whether `eqn` divides by a mask's keep rate, and so is not the model's own gain."""
    if eqn.name not in ("mul", "div") or not is_affine(eqn):
        return False
    (constant,) = (var for var in eqn.inputs if not var.varies)
    if not (number := known_number(constant)):
        return constant in sources.extra and unbroadcast(constant).size == 1
    kept = number if eqn.name == "div" else 1 / number
    if not rates:
        return eqn.name == "div" and 0 < kept <= 1
    return any(math.isclose(kept, share, rel_tol=0.01) for p in rates for share in (p, 1 - p))


def _merged(eqns: list[Equation], noise: dict[Var, Var]) -> Equation:
    """Merges equations into one, whose first operand is the tensor that the noise acts on."""
    inputs = sorted(operands_of(eqns), key=lambda var: not var.varies or var in noise)
    name, last = ADDED_NOISE if eqns[0].name in ("add", "sub") else DROPOUT, eqns[-1]
    primitive = _MergedPrimitive(name, Routine(inputs, last.outputs))
    merged = Equation(last.index, primitive, {}, inputs, last.outputs)
    last.output.source = merged
    for var in inputs:
        var.users = [merged if user in eqns else user for user in var.users]
    return merged


def greatest_gain(eqn: Equation, read: Callable[[Var], jax.Array]) -> jax.Array:
    """Returns the greatest factor by which a dropout multiplies an element, and at least 1."""
    x, *others = eqn.inputs

    def factor(*operands: jax.Array) -> jax.Array:
        ones, zeros = (eqn.primitive.bind(jnp.full(x.shape, n, x.dtype), *operands) for n in (1, 0))
        return (ones - zeros).astype(np.float32)

    if any(var.varies for var in others):
        factor = jax.vmap(factor, [0 if var.varies else None for var in others])
    return jax.lax.stop_gradient(factor(*map(read, others))).max(initial=1)
