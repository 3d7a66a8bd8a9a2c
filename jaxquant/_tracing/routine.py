"""Routine: some equations of a program, as a function of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant._tracing.program import Equation, Var, bind, equations_to, evaluate, flatten


class Routine:
    """A function that computes `results` from `inputs` by the equations between them.

    Equal equations on equal shapes compare equal, so that repeated layers are compiled once. It
    holds copies of them, since the caches of `jit` would otherwise keep all weights alive.
    """

    def __init__(self, inputs: Sequence[Var], results: Sequence[Var]) -> None:
        copies = {var: Var(var.shape, var.dtype) for var in inputs}
        eqns = equations_to(results, copies.__contains__)
        for eqn in eqns:
            copy = Equation(eqn.index, eqn.primitive, eqn.params, [], [])
            copy.inputs = [copies[var] for var in eqn.inputs]
            copy.outputs = [Var(var.shape, var.dtype, source=copy) for var in eqn.outputs]
            copies.update(zip(eqn.outputs, copy.outputs, strict=True))
        self.inputs, self.results = [copies[v] for v in inputs], [copies[v] for v in results]
        place = {var: index for index, var in enumerate(copies)}.get
        self._key = (
            tuple((var.shape, var.dtype) for var in inputs),
            tuple((e.primitive, *e.params.items(), *map(place, e.inputs)) for e in eqns),
            tuple(map(place, results)),
        )

    def __call__(self, operands: Sequence[Any], apply: Callable[..., Any] = bind) -> list[Any]:
        values = dict(zip(self.inputs, operands, strict=True))
        return [evaluate(result, values, apply) for result in self.results]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Routine) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def operands_of(eqns: Sequence[Equation]) -> list[Var]:
    """Returns the tensors that the equations read and that none of them computes."""
    inner = {var for eqn in eqns for var in eqn.outputs}
    return list(dict.fromkeys(var for eqn in eqns for var in eqn.inputs if var not in inner))


def call_compiled(function: Callable[[], Any]) -> Any:
    """Calls a function of the arrays that it closes over, as one compiled program.

    Unlike with `jit`, functions that have the same equations on the same shapes share that program.
    Custom derivatives are dropped.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    eqns, results = flatten(jaxpr, [])
    computed = [var for var in results if var.source]
    operands = operands_of(eqns)
    values = _compiled(Routine(operands, computed), [v.value for v in operands]) if eqns else []
    found = dict(zip(computed, values, strict=True))
    leaves = [found[var] if var.source else jax.numpy.asarray(var.value) for var in results]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


_compiled = jax.jit(Routine.__call__, static_argnums=0)
