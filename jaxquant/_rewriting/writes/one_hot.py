"""Finds updates that compute a whole cache anew, though a one-hot mask changes one row of it."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._rewriting.operands import (
    Elementwise,
    Expression,
    Labelled,
    as_operand,
    before_all_rearranging,
    evaluated,
    leaves_of,
    numbered,
)
from jaxquant._rewriting.program import Program, keeps_elements, number_in
from jaxquant._rewriting.writes.spellings import Write, as_starts, is_writable, origin_of
from jaxquant._tracing.factors import Factor, aligned, joined, sizes
from jaxquant._tracing.primitives import CAST
from jaxquant._tracing.program import Equation
from jaxquant._types.qparams import Shape
from jaxquant.ops.formats.quantized_cache import decoded

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "not": operator.not_,
    CAST: lambda x: x,
}
_MAX_DEPTH = 5  # in equations, from an update to its one-hot mask


def replace_one_hot_updates(program: Program) -> None:
    edits = {}
    for eqn in program.eqns:
        if eqn.name in ("select_n", "add") and is_writable(eqn.output):
            expression = _expanded(numbered(eqn.output), _MAX_DEPTH)
            if write := _as_write(expression, eqn, set(program.inputs)):
                edits[eqn] = [write]
    if edits:
        program.replace(edits)


def _as_one_hot(tensor: Expression) -> tuple[Factor, Labelled] | None:
    """Recognises the mask `arange(n) == positions`, and returns its factor and `positions`."""
    if not isinstance(tensor, Labelled) or (eqn := tensor.var.source) is None or eqn.name != "eq":
        return None
    pair = [before_all_rearranging(as_operand(var, tensor.axes)) for var in eqn.inputs]
    for (var, axes), positions in pair, pair[::-1]:
        if var.source is not None and var.source.name == "iota":
            counted = axes[var.source.params["dimension"]]
        else:
            is_known = isinstance(var.value, np.ndarray) and var.value.ndim == 1
            counted = axes[0] if is_known and (var.value == np.arange(var.size)).all() else ()
        is_alone = len(counted) == 1 and all(
            x.role != counted[0].role for x in joined(positions.axes)
        )
        if is_alone and var.dtype in (np.int32, np.int64):
            return counted[0], positions
    return None


def _expanded(tensor: Labelled, depth: int) -> Expression:
    """Returns a tensor as arithmetic on one-hot masks and other tensors, or else as it is."""
    var, axes = tensor = before_all_rearranging(tensor)
    if depth == 0 or var.source is None or var.source.name not in {*_ARITHMETIC, "select_n"}:
        return tensor
    operands = tuple(_expanded(as_operand(x, axes), depth - 1) for x in var.source.inputs)
    has_one_hot = any(_as_one_hot(leaf) for operand in operands for leaf in leaves_of(operand))
    return Elementwise(var.source, operands) if has_one_hot else tensor


def _value_in_other_rows(expression: Expression) -> Labelled | float | None:
    """Returns the tensor or the number that an expression equals where its masks are 0."""
    if isinstance(expression, Labelled):
        number = 0.0 if _as_one_hot(expression) else number_in(expression.var)
        return expression if number is None else number
    name, operands = expression.eqn.name, list(map(_value_in_other_rows, expression.operands))
    numbers = [x for x in operands if isinstance(x, float)]
    if name == "select_n":
        return operands[1 + int(operands[0])] if operands[0] in (0, 1) else None
    if len(numbers) == len(operands):
        return float(_ARITHMETIC[name](*numbers)) if set(numbers) <= {0, 1} else None
    if name == "mul" and numbers == [0]:
        return 0.0
    is_neutral = (name, numbers) in (("mul", [1]), ("add", [0]))
    return next(x for x in operands if not isinstance(x, float)) if is_neutral else None


def _as_write(expression: Expression, eqn: Equation, inputs: set[Any]) -> Equation | None:
    """Returns a write in place of `eqn`, if that changes only the rows that one mask selects."""
    leaves, whole = list(leaves_of(expression)), numbered(eqn.output)
    masks = set(filter(None, map(_as_one_hot, leaves)))
    cache = _value_in_other_rows(expression) if len(masks) == 1 else None
    if not isinstance(cache, Labelled) or origin_of(cache.var) not in inputs:
        return None
    ((counted, positions),), factors = masks, joined(whole.axes)
    axis = int(counted.role)
    tensors = [positions, *(leaf for leaf in leaves if not _as_one_hot(leaf))]
    has_whole_axes = all(x in factors for leaf in [*leaves, positions] for x in joined(leaf.axes))
    if not has_whole_axes or counted not in factors or joined(cache.axes) != factors:
        return None
    lead = {str(i) for i in range(len(eqn.output.shape) - 1)}
    array = next((x for x in _with_reshapes(eqn, cache) if x.shape == eqn.output.shape), None)
    if array is None or not {x.role for x in [counted, *joined(positions.axes)]} <= lead:
        return None

    def windows(*arrays: Any) -> tuple[Any, jax.Array]:
        given = {x: _laid_out(own, x, whole) for x, own in zip(tensors, arrays, strict=True)}
        return _selected_rows(expression, given, as_starts(given[positions]), axis, whole.var.shape)

    return Write([x.var for x in tensors], windows, False).equation(array, eqn.output)


def _laid_out(array: Any, tensor: Labelled, whole: Labelled) -> Any:
    """Gives an array the axes of `whole`, with size 1 on those that it lacks."""
    own, factors = joined(tensor.axes), joined(whole.axes)
    shape = tuple(math.prod(x.size for x in axis if x in own) for axis in whole.axes)
    if own == factors:
        return array.reshape(shape)
    return aligned(jnp.reshape(decoded(array), sizes(own)), own, factors).reshape(shape)


def _selected_rows(
    expression: Expression, arrays: dict[Labelled, Any], places: jax.Array, axis: int, shape: Shape
) -> tuple[jax.Array, jax.Array]:
    """Computes an expression only at some places on an axis, as windows and their starts."""
    inside = places.clip(0, shape[axis] - 1)

    def at_places(tensor: Labelled) -> Any:
        if tensor not in arrays:  # It is the one-hot mask.
            return jnp.ones((1,) * len(shape), bool)
        take = functools.partial(jnp.take_along_axis, indices=inside, axis=axis, mode="clip")
        array = arrays[tensor]
        return decoded(jax.tree.map(take, array) if array.shape[axis] > 1 else array)

    rows = jnp.broadcast_to(
        evaluated(expression, at_places), (*shape[:axis], 1, *shape[axis + 1 :])
    )
    varying = [i for i, size in enumerate(places.shape) if size > 1]
    window = [1 if i in (axis, *varying) else size for i, size in enumerate(shape)]
    starts = [
        places if i == axis else jax.lax.broadcasted_iota(np.int32, places.shape, i)
        for i in range(len(shape))
    ]
    rows = jnp.moveaxis(rows, varying, range(len(varying))).reshape(-1, *window)
    return rows, jnp.stack(starts, -1).reshape(-1, len(shape))


def _with_reshapes(eqn: Equation, cache: Labelled) -> list[Any]:
    """Returns the cache, and those of its reshapes that are computed before `eqn`."""
    found = [cache.var]
    for var in found:
        found += [x.output for x in var.users if x and x.index < eqn.index and keeps_elements(x)]
    return found
