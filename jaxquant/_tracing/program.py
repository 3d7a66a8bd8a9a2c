"""A jaxpr as one flat list of `Equation`s, with its calls inlined."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxquant._runtime.sharding import vary_alike
from jaxquant._types.qparams import Shape

PLAIN_CALLS = {"jit", "pjit", "closed_call"}
# These differ from plain calls only under differentiation.
_CALLS = PLAIN_CALLS | {"custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_indices = itertools.count()  # so an equation comes after its sources, even across traces


@dataclasses.dataclass(eq=False, repr=False)
class Var:
    """A tensor of the traced function, linked to the equations that compute and read it."""

    shape: Shape
    dtype: Any
    value: Any = None  # of a literal, of an array that the function closes over, or of noise
    varies: bool = False  # whether it depends on the function's input
    weight: str | None = None  # the path of the first weight that it depends on
    source: "Equation | None" = None
    users: list["Equation | None"] = dataclasses.field(default_factory=list)  # None is the caller
    aval: Any = None  # JAX's type of it, which also says how it is sharded

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def is_key(self) -> bool:
        return jnp.issubdtype(self.dtype, jax.dtypes.prng_key)

    @property
    def sole_user(self) -> "Equation | None":
        return self.users[0] if len(self.users) == 1 else None


@dataclasses.dataclass(eq=False, repr=False)
class Equation:
    """An equation of a jaxpr, on `Var`s. Variables name it `eqn`, and JAX's own `jaxpr_eqn`."""

    index: int
    primitive: Any
    params: dict[str, Any]
    inputs: list[Var]
    outputs: list[Var]
    origins: tuple[Any, ...] = ()  # its place in the source code, then that of each enclosing call
    has_effects: bool = False

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def output(self) -> Var:
        return self.outputs[0]

    @property
    def line(self) -> str:
        """Returns its place in the user's source, or an empty string if that is unknown."""
        return next(filter(None, map(source_info_util.summarize, self.origins)), "")

    @property
    def varying(self) -> list[Var]:
        """Returns the operands that depend on the function's input, each once."""
        return list(dict.fromkeys(var for var in self.inputs if var.varies))


def new_equation(
    primitive: Any, params: Any, inputs: list[Var], results: Iterable[Any], origins: Any = ()
) -> Equation:
    """Returns an equation with outputs like `results`. It is not added to its inputs' `users`."""
    eqn = Equation(next(_indices), primitive, params, inputs, [], origins)
    weight = next((var.weight for var in inputs if var.weight is not None), None)
    eqn.outputs = [Var(y.shape, y.dtype, None, bool(eqn.varying), weight, eqn) for y in results]
    return eqn


def flatten(closed: Any, arguments: Sequence[Var]) -> tuple[list[Equation], list[Var]]:
    """Returns the equations that a jaxpr's results need, and those results. Fills in `users`."""
    _, results = inline(closed, arguments)
    needed = equations_to(results)
    for eqn in needed:
        for var in eqn.inputs:
            var.users.append(eqn)
    for var in results:
        var.users.append(None)
    return needed, results


def inline(
    jaxpr: Any, arguments: Sequence[Var], names: set[str] = _CALLS
) -> tuple[list[Equation], list[Var]]:
    """Returns all equations of a jaxpr and its results, inlining the calls that `names` lists."""
    eqns: list[Equation] = []

    def visit(closed: Any, arguments: Sequence[Var], calls: Any = ()) -> list[Var]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        found = dict(zip(jaxpr.invars, arguments, strict=True))
        for atom, value in zip(jaxpr.constvars, constants, strict=True):
            found[atom] = Var(atom.aval.shape, atom.aval.dtype, value)

        def read(atom: Any) -> Var:
            aval = atom.aval
            if isinstance(atom, Literal):
                return Var(aval.shape, aval.dtype, np.asarray(atom.val, aval.dtype))
            return found[atom]

        for jaxpr_eqn in jaxpr.eqns:
            primitive, params = jaxpr_eqn.primitive, jaxpr_eqn.params
            inputs, origins = list(map(read, jaxpr_eqn.invars)), (jaxpr_eqn.source_info, *calls)
            if primitive.name in names:
                outputs = visit(params.get("call_jaxpr") or params["jaxpr"], inputs, origins)
            else:
                avals = [atom.aval for atom in jaxpr_eqn.outvars]
                eqns.append(new_equation(primitive, params, inputs, avals, origins))
                outputs, eqns[-1].has_effects = eqns[-1].outputs, bool(jaxpr_eqn.effects)
                for var, aval in zip(outputs, avals, strict=True):
                    var.aval = aval
            found.update(zip(jaxpr_eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    return eqns, visit(jaxpr, arguments)


def equations_to(
    results: Iterable[Var], is_given: Callable[[Var], bool] = lambda _: False
) -> list[Equation]:
    """Returns, in order, the equations that compute `results` from the tensors that are given."""
    found: set[Equation] = set()
    pending = list(results)
    while pending:
        var = pending.pop()
        if var.source is not None and var.source not in found and not is_given(var):
            found.add(var.source)
            pending += var.source.inputs
    return sorted(found, key=lambda eqn: eqn.index)


def lines_of(eqns: Iterable[Equation]) -> dict[str, str]:
    """Maps each primitive to the first line of the user's source that uses it, even in loops."""
    found: dict[str, str] = {}
    for eqn in eqns:
        if eqn.name not in found:
            found[eqn.name] = eqn.line
        # Newer versions of JAX have parameters with input types that are not jaxprs.
        bodies = (x for x in jax.tree.leaves(eqn.params) if hasattr(x, "eqns"))
        for body in (x for x in bodies if hasattr(x, "in_avals")):
            inner = inline(body, [Var(aval.shape, aval.dtype) for aval in body.in_avals])[0]
            found |= {
                name: x or eqn.line for name, x in lines_of(inner).items() if name not in found
            }
    return found


def bind(eqn: Equation, *operands: Any) -> Any:
    return eqn.primitive.bind(*vary_alike(operands), **eqn.primitive.get_bind_params(eqn.params))


def evaluate(
    result: Var, values: MutableMapping[Var, Any], apply: Callable[..., Any] = bind
) -> Any:
    """Computes `result` from `values`, to which it adds the tensors on the way."""

    def read(var: Var) -> Any:
        return values.get(var, var.value)

    for eqn in equations_to([result], values.__contains__):
        outputs = apply(eqn, *map(read, eqn.inputs))
        several = eqn.primitive.multiple_results
        values.update(zip(eqn.outputs, outputs if several else [outputs], strict=True))
    return read(result)
