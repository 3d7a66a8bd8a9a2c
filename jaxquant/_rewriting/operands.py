"""Follows a tensor back to the arrays that it was made of, and tracks the factors of its axes."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxquant._rewriting.program import expression_key, is_local, keeps_elements
from jaxquant._tracing.factors import Axes, Factor, as_axes, joined
from jaxquant._tracing.primitives import ELEMENTWISE
from jaxquant._tracing.program import Equation, Var, bind

_MAX_DEPTH = 6  # So many elementwise equations are followed back. A mask needs only a few.


class Labelled(NamedTuple):
    """A tensor and the factors of its axes. It is broadcast along any factor that it lacks."""

    var: Var
    axes: Axes


class Elementwise(NamedTuple):
    """An elementwise equation that is applied to its operands before they are broadcast."""

    eqn: Equation
    operands: tuple["Labelled | Elementwise", ...]


Expression = Labelled | Elementwise


def numbered(var: Var) -> Labelled:
    """Gives each axis a factor of its own, whose role is the axis's number."""
    sizes = enumerate(var.shape)
    return Labelled(var, tuple((Factor(str(i), n, 1),) if n > 1 else () for i, n in sizes))


def before_rearranging(tensor: Labelled) -> Labelled | None:
    """Steps back over a transposition, a reshape or a broadcast, if the factors allow that."""
    eqn, axes = tensor.var.source, tensor.axes
    if eqn is None or len(eqn.inputs) != 1:
        return None
    source, found = eqn.inputs[0], None
    if eqn.name == "transpose":
        found = tuple(axes[axis] for axis in np.argsort(eqn.params["permutation"]))
    elif eqn.name == "broadcast_in_dim":
        places = zip(eqn.params["broadcast_dimensions"], source.shape, strict=True)
        found = tuple(axes[axis] if size > 1 else () for axis, size in places)
    elif keeps_elements(eqn) and is_local(source):
        found = as_axes(joined(axes), source.shape)
    return None if found is None else Labelled(source, found)


def before_all_rearranging(tensor: Labelled) -> Labelled:
    while earlier := before_rearranging(tensor):
        tensor = earlier
    return tensor


def unrepeated(tensor: Labelled, depth: int = _MAX_DEPTH) -> Expression:
    """Returns an expression for a tensor that skips the broadcasts in it, where that is smaller."""
    var, axes = tensor = before_all_rearranging(tensor)
    if depth == 0 or var.source is None or var.source.name not in ELEMENTWISE:
        return tensor
    operands = (unrepeated(as_operand(x, axes), depth - 1) for x in var.source.inputs)
    expression = Elementwise(var.source, tuple(operands))
    return expression if _element_count(expression) < var.size else tensor


def as_operand(var: Var, axes: Axes) -> Labelled:
    """Labels an operand of an elementwise equation whose result has these axes."""
    return Labelled(var, tuple(axes[i] if size > 1 else () for i, size in enumerate(var.shape)))


def leaves_of(expression: Expression) -> Iterator[Labelled]:
    if isinstance(expression, Labelled):
        yield expression
    else:
        for operand in expression.operands:
            yield from leaves_of(operand)


def factors_of(expression: Expression) -> list[Factor]:
    return [factor for leaf in leaves_of(expression) for factor in joined(leaf.axes)]


def key_of(expression: Expression) -> Hashable:
    """Returns a key that is equal for expressions that are known to be equal."""
    if isinstance(expression, Labelled):
        return expression_key(expression.var), tuple(joined(expression.axes))
    return expression.eqn.name, repr(expression.eqn.params), *map(key_of, expression.operands)


def evaluated(expression: Expression, lay_out: Callable[[Labelled], Any]) -> Any:
    """Computes an expression from its leaves, which `lay_out` gives as arrays that broadcast."""
    if isinstance(expression, Labelled):
        return lay_out(expression)
    operands = (evaluated(operand, lay_out) for operand in expression.operands)
    return bind(expression.eqn, *jnp.broadcast_arrays(*operands))


def _element_count(expression: Expression) -> float:
    factors = factors_of(expression)
    split = refiner(factors)
    return math.inf if split is None else math.prod(x.size for x in set(split(factors)))


def refiner(factors: Sequence[Factor]) -> Callable[[Sequence[Factor]], list[Factor]] | None:
    """Returns a function that splits factors wherever any of these begins or ends.

    Returns None if they divide some role in ways that do not fit together.
    """
    cuts: dict[str, list[int]] = {}
    for role, size, stride in factors:
        cuts[role] = sorted({*cuts.get(role, ()), stride, stride * size}, reverse=True)
    parts = [
        (role, *divmod(outer, inner), inner)
        for role, own in cuts.items()
        for outer, inner in itertools.pairwise(own)
    ]
    if any(remainder for _, _, remainder, _ in parts):
        return None
    return lambda given: [
        Factor(role, size, stride)
        for whole in given
        for role, size, _, stride in parts
        if role == whole.role and whole.stride <= stride < whole.stride * whole.size
    ]
