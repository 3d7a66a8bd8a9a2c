"""A list of equations that passes may edit, and the equations that they put in."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from jaxquant._tracing.primitives import (
    CAST,
    COPIES,
    ELEMENTWISE,
    RESHAPES,
    SHARDINGS,
    transposes_too,
)
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import PLAIN_CALLS, Equation, Var, inline, new_equation

# On a single device, these primitives return their operand unchanged.
IDENTITIES = {*COPIES, *SHARDINGS, "pvary"}
SLICES = {"slice", "dynamic_slice", "split", "unstack"}


@dataclasses.dataclass(frozen=True)
class Function:
    """A Python function that serves as an equation's primitive. It may take quantized caches."""

    name: str
    bind: Callable[..., Any]
    multiple_results: ClassVar[bool] = False

    def get_bind_params(self, params: Any) -> dict[str, Any]:
        return {}


def calling(
    name: str, function: Callable[..., Any], inputs: Iterable[Var], output: Var, **params: Any
) -> Equation:
    """Returns an equation that computes `output` by a function. Only passes read `params`."""
    eqn = new_equation(Function(name, function), params, list(inputs), [])
    eqn.outputs = [output]
    return eqn


def copying(source: Var, output: Var) -> Equation:
    """Returns an equation that gives `output` the value of `source`."""
    return calling("copy", lambda x: x, [source], output)


def like(var: Var, shape: Sequence[int] | None = None) -> Var:
    """Returns a new tensor that differs from `var` at most in its shape."""
    if shape is None:
        return dataclasses.replace(var, source=None, users=[], value=None)
    return Var(tuple(shape), var.dtype, varies=var.varies, weight=var.weight)


@dataclasses.dataclass
class Program:
    """The equations of a function, in order, with its plain calls inlined."""

    inputs: list[Var]
    eqns: list[Equation]
    results: list[Var]
    # In the body of a scan, these inputs have a known value at each step.
    counters: dict[Var, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, jaxpr: Any, inputs: Sequence[Var]) -> Self:
        program = cls(list(inputs), *inline(jaxpr, inputs, PLAIN_CALLS))
        program._link()
        return program

    def replace(self, edits: Mapping[Equation, Sequence[Equation]]) -> None:
        """Puts other equations in the place of some, and drops all that nothing needs."""
        eqns = [new for old in self.eqns for new in edits.get(old, [old])]
        needed, self.eqns = set(self.results), []
        for eqn in reversed(eqns):
            if eqn.has_effects or needed.intersection(eqn.outputs):
                needed.update(eqn.inputs)
                self.eqns.append(eqn)
        self.eqns.reverse()
        self._link()

    def _link(self) -> None:
        """Renumbers the equations in their order, and updates each tensor's source and users."""
        for eqn in self.eqns:
            for var in (*eqn.inputs, *eqn.outputs):
                var.users = []
        for eqn, index in zip(self.eqns, sorted(eqn.index for eqn in self.eqns), strict=True):
            eqn.index = index
            for var in eqn.inputs:
                var.users.append(eqn)
            for var in eqn.outputs:
                var.source = eqn
        for var in self.results:
            var.users.append(None)


def is_local(var: Var) -> bool:
    """Returns whether a tensor is not empty, and lies whole on each device that has it."""
    mesh = var.aval.sharding.mesh if hasattr(var.aval, "sharding") else None
    shared = [n for name, n in mesh.shape.items() if name not in mesh.manual_axes] if mesh else []
    return var.size > 0 and max(shared, default=1) == 1


def has_sizes(var: Var) -> bool:
    """Returns whether no size of a tensor is symbolic."""
    return all(isinstance(size, int) for size in var.shape)


def keeps_elements(eqn: Equation) -> bool:
    """Returns whether `eqn` is a reshape or a copy, of any dtype."""
    is_of_kind = (
        eqn.name in RESHAPES | IDENTITIES and len(eqn.inputs) == 1 and not transposes_too(eqn)
    )
    return is_of_kind and eqn.inputs[0].size == eqn.output.size


def picked(var: Var) -> dict[int, int | Var] | None:
    """Returns the index on each axis, if `var` is a slice of length 1 on every cut axis."""
    eqn = var.source
    if eqn is None or eqn.name not in SLICES:
        return None
    whole, params = eqn.inputs[0].shape, eqn.params
    if eqn.name == "unstack":
        return {params["axis"]: eqn.outputs.index(var)} if whole[params["axis"]] > 1 else {}
    cut = [axis for axis, size in enumerate(var.shape) if size != whole[axis]]
    if any(var.shape[axis] != 1 for axis in cut):
        return None
    if eqn.name == "split":
        return {axis: int(sum(params["sizes"][: eqn.outputs.index(var)])) for axis in cut}
    starts = params["start_indices"] if eqn.name == "slice" else eqn.inputs[1:]
    return {axis: as_index(starts[axis], whole[axis]) for axis in cut}


def as_index(index: Any, size: int) -> int | Var:
    """Returns an index as a number if it is known, clamped as a dynamic slice would clamp it."""
    known = number_in(index) if isinstance(index, Var) else index
    return index if known is None else int(min(max(known, 0), size - 1))


def expression_key(var: Var, depth: int = 8) -> Hashable:
    """Returns a key that is equal for tensors computed alike from the same tensors.

    It compares the last `depth` elementwise equations.
    """
    eqn = var.source
    if eqn is None and var.size == 1 and isinstance(var.value, np.ndarray):
        return var.value.item()
    if eqn is None or depth == 0 or eqn.name not in ELEMENTWISE | RESHAPES:
        return var
    if var.size == 1 and (
        keeps_elements(eqn) or (eqn.name == CAST and var.dtype == eqn.inputs[0].dtype)
    ):
        return expression_key(eqn.inputs[0], depth)
    return eqn.name, repr(eqn.params), *(expression_key(x, depth - 1) for x in eqn.inputs)


def number_in(var: Var) -> float | None:
    """Returns the one number that fills a tensor, if that is known."""
    while (eqn := var.source) is not None and (eqn.name in RESHAPES or keeps_elements(eqn)):
        var = eqn.inputs[0]
    return known_number(var)
