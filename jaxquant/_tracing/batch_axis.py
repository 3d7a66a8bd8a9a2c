"""Follows the batch axis through a function, to find an equation that mixes its examples.

The function is traced for two and for three examples. A tensor's batch axis is the one whose size
differs between the traces, so only the primitives that act along an axis need rules of their own.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant._tracing.functions import Program
from jaxquant._tracing.primitives import works_along_rows
from jaxquant._tracing.probing import probe
from jaxquant._tracing.program import Equation, Var, flatten
from jaxquant._tracing.regions import regions

_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}


class _BatchAxis(NamedTuple):
    """The axis of a tensor along which its examples lie."""

    axis: int
    repeats: int  # how often the axis runs through the examples, as after `concatenate([x, y])`


def mixing_equation(two: Program, three: Program) -> str | None:
    """Describes the first equation whose result for one example depends on another example.

    Returns None if there is none, or if the traces differ in their equations, as in a Python loop.
    """
    arguments = (program.weights + program.inputs for program in (two, three))
    eqn = _follow(two.eqns, three.eqns, _batch_axes(*arguments))
    return None if eqn is None else " at ".join(filter(None, [eqn.name, eqn.line]))


def _batch_axes(tensors: Sequence[Var], larger: Sequence[Var]) -> dict[Var, _BatchAxis]:
    """Returns the batch axis of each tensor that has one, given its shape in a larger batch."""
    axes = zip(tensors, map(_batch_axis, tensors, larger), strict=True)
    return {var: _BatchAxis(axis, 1) for var, axis in axes if axis is not None}


def _batch_axis(var: Var, larger: Var) -> int | None:
    """Returns the only axis that grows from `var` to `larger`, if it grows with the batch."""
    sizes = list(zip(var.shape, larger.shape, strict=False))
    axes = [axis for axis, (two, three) in enumerate(sizes) if two != three]
    return axes[0] if len(axes) == 1 and 3 * sizes[axes[0]][0] == 2 * sizes[axes[0]][1] else None


def _follow(
    two: list[Equation], three: list[Equation], batch_axes: dict[Var, _BatchAxis]
) -> Equation | None:
    """Returns the first equation that mixes examples, and fills in `batch_axes` on the way."""
    if [eqn.name for eqn in two] != [eqn.name for eqn in three]:
        return None
    for eqn, larger in zip(two, three, strict=True):
        given = {
            index: batch_axes[var] for index, var in enumerate(eqn.inputs) if var in batch_axes
        }
        if not given:
            continue
        if any(_acts_along(eqn, index, place.axis) for index, place in given.items()):
            return eqn
        if eqn.name in _BODIES and (inner := _follow_bodies(eqn, larger, given)):
            return inner
        for var, other in zip(eqn.outputs, larger.outputs, strict=True):
            axis = _batch_axis(var, other)
            if axis is not None and (repeats := _repeats(eqn, given, var, axis)):
                batch_axes[var] = _BatchAxis(axis, repeats)
            elif _is_used(var) and eqn.name not in _BODIES and not _only_stabilizes(eqn):
                return eqn
    return None


def _is_used(var: Var) -> bool:
    """Returns whether `var` is really read: `jnp.pad` repeats the first example zero times."""
    reshapes = ("broadcast_in_dim", "reshape", "tile")
    return var.size > 0 and any(
        user is None or user.name not in reshapes or _is_used(user.output) for user in var.users
    )


def _acts_along(eqn: Equation, index: int, axis: int) -> bool:
    """Returns whether `eqn` mixes elements along an operand's axis, even if its size stays."""
    params = eqn.params
    match eqn.name:
        case "cumsum" | "cumprod" | "cummax" | "cummin" | "cumlogsumexp":
            return axis == params["axis"]
        case "sort":
            return axis == params["dimension"]
        case "rev":
            return axis in params["dimensions"]
        case "pad":
            return any(params["padding_config"][axis][:2])
        case "fft":
            return axis >= len(eqn.inputs[0].shape) - len(params["fft_lengths"])
        case "dot_general":
            return axis in params["dimension_numbers"][0][index]
        case "conv_general_dilated":
            return axis in params["dimension_numbers"][index][2:]
    return "window_dimensions" in params and params["window_dimensions"][axis] != 1


def _repeats(eqn: Equation, given: dict[int, _BatchAxis], result: Var, axis: int) -> int:
    """Returns how often the result's axis runs through the examples, or 0 if it shuffles them."""
    (index, place), size = next(iter(given.items())), result.shape[axis]
    shape, repeats = eqn.inputs[index].shape, place.repeats
    if eqn.name == "reshape":
        order = list(eqn.params["dimensions"] or range(len(shape)))
        before = math.prod(shape[a] for a in order[: order.index(place.axis)])
        repeats, rest = divmod(before * repeats, math.prod(result.shape[:axis]))
        return 0 if rest or size % (2 * repeats) else repeats
    periods = {eqn.inputs[i].shape[p.axis] // p.repeats for i, p in given.items()}
    if eqn.name in ("concatenate", "slice", "split") and size != shape[place.axis]:
        period, start = periods.pop(), eqn.params.get("start_indices", {axis: 0})[axis]
        if (strides := eqn.params.get("strides")) and strides[axis] != 1:
            return repeats
        return 0 if periods or start % period or size % period else size // period
    if eqn.name == "dynamic_slice" and size != shape[place.axis]:
        return 0
    return repeats if eqn.name in _BODIES or len({p.repeats for p in given.values()}) == 1 else 0


def _follow_bodies(
    eqn: Equation, larger: Equation, given: dict[int, _BatchAxis]
) -> Equation | None:
    """Returns an equation that mixes examples in a loop or a branch, which may be `eqn` itself."""
    bodies, others = (e.params[_BODIES[e.name]] for e in (eqn, larger))
    if not isinstance(bodies, tuple):
        bodies, others = [bodies], [others]
    if eqn.params.get("length") != larger.params.get("length"):
        # It is a loop over the examples, so they can mix only through its carry.
        body = bodies[0]
        is_sliced = any(body.in_avals[i].shape != eqn.inputs[i].shape for i in given)
        carries = any(a.shape == v.shape for a, v in zip(body.out_avals, eqn.outputs, strict=True))
        return eqn if is_sliced and carries else None
    for body, other in zip(bodies, others, strict=True):
        of_two, of_three = ([Var(a.shape, a.dtype) for a in b.in_avals] for b in (body, other))
        eqns, larger_eqns = flatten(body, of_two)[0], flatten(other, of_three)[0]
        if inner := _follow(eqns, larger_eqns, _batch_axes(of_two, of_three)):
            return inner
    return None


def _only_stabilizes(eqn: Equation) -> bool:
    """Returns whether `eqn` is a maximum that only stabilizes a softmax: `exp(x - x.max())`."""
    if eqn.name != "reduce_max":
        return False
    x, rng = eqn.inputs[0], np.random.default_rng(0)
    repeated = eqn.name, eqn.inputs, eqn.params
    for region in regions(x, works_along_rows):
        if eqn in region.eqns and region.result is not eqn.output:
            given = {x: rng.uniform(-1, 1, x.shape)}
            same = [e.output for e in region.eqns if (e.name, e.inputs, e.params) == repeated]
            maxima = (rng.uniform(-300, 300, eqn.output.shape) for _ in range(4))
            found: Any = [probe(region.result, given | dict.fromkeys(same, m)) for m in maxima]
            if found[0] is not None and np.ptp(found[0]) and np.allclose(found, found[0], 0, 1e-9):
                return True
    return False
