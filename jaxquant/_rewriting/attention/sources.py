"""Finds the array in which keys or values lie, so that the kernel can read them there."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxquant._rewriting.operands import Labelled, before_rearranging
from jaxquant._rewriting.program import picked
from jaxquant._tracing.factors import Factor
from jaxquant._tracing.primitives import CAST
from jaxquant._tracing.program import Var
from jaxquant._types.arguments import FLOAT_DTYPES


class Source(NamedTuple):
    tensor: Labelled
    indices: dict[Factor, int | Var]  # They pick one cache of a stack, by factors of the tensor.


def sources_of(tensor: Labelled, name: str) -> Iterator[Source]:
    """Yields the tensor, and each earlier one that was indexed, cast or rearranged to give it.

    The roles of a stack's factors begin with `name`.
    """
    indices: dict[Factor, int | Var] = {}
    while True:
        yield Source(tensor, dict(indices))
        var, axes = tensor
        if (eqn := var.source) is None or not eqn.inputs:
            return
        whole = eqn.inputs[0]
        if earlier := before_rearranging(tensor):
            tensor = earlier
        elif eqn.name == CAST and whole.dtype in FLOAT_DTYPES:
            tensor = Labelled(whole, axes)
        elif (picks := picked(var)) is not None:
            own = list(axes)
            if len(whole.shape) > len(axes):
                own.insert(eqn.params["axis"], ())
            for axis, index in picks.items():
                factor = Factor(f"{name} {len(indices)}", whole.shape[axis], 1)
                own[axis], indices[factor] = (factor,), index
            tensor = Labelled(whole, tuple(own))
        else:
            return
