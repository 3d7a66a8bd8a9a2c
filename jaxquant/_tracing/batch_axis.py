"""Follows the batch axis through a function, to find a step that mixes its examples.

The function is traced for two and for three examples. A value's batch axis is the one whose size
differs between the traces, so only the steps that act along an axis need rules of their own.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import source_info_util

from jaxquant._tracing.functions import Program
from jaxquant._tracing.primitives import works_along_rows
from jaxquant._tracing.probing import probe
from jaxquant._tracing.program import Equation, Var, flatten
from jaxquant._tracing.regions import regions

_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}


class _Place(NamedTuple):
    axis: int
    repeats: int  # how often the axis runs through the examples, as after `concatenate([x, y])`


def mixing_equation(two: Program, three: Program) -> str | None:
    """Describes the first step whose result for one example depends on another.

    None if there is no such step, or if the traces have other steps, as a Python loop gives them.
    """
    arguments = (program.weights + program.inputs for program in (two, three))
    eqn = _follow(two.eqns, three.eqns, _places(*arguments))
    if eqn is None:
        return None
    lines = filter(None, map(source_info_util.summarize, eqn.origins))
    return " at ".join([eqn.name, *lines][:2])


def _places(values: Sequence[Var], twins: Sequence[Var]) -> dict[Var, _Place]:
    axes = zip(values, map(_batch_axis, values, twins), strict=True)
    return {var: _Place(axis, 1) for var, axis in axes if axis is not None}


def _batch_axis(var: Var, twin: Var) -> int | None:
    """None unless exactly one axis grows, and in proportion."""
    sizes = list(zip(var.shape, twin.shape, strict=False))
    axes = [axis for axis, (two, three) in enumerate(sizes) if two != three]
    return axes[0] if len(axes) == 1 and 3 * sizes[axes[0]][0] == 2 * sizes[axes[0]][1] else None


def _follow(
    eqns: list[Equation], twins: list[Equation], places: dict[Var, _Place]
) -> Equation | None:
    if [eqn.name for eqn in eqns] != [twin.name for twin in twins]:
        return None
    for eqn, twin in zip(eqns, twins, strict=True):
        given = {index: places[var] for index, var in enumerate(eqn.inputs) if var in places}
        if not given:
            continue
        if any(_acts_along(eqn, index, place.axis) for index, place in given.items()):
            return eqn
        if eqn.name in _BODIES and (inner := _follow_bodies(eqn, twin, given)):
            return inner
        for var, other in zip(eqn.outputs, twin.outputs, strict=True):
            axis = _batch_axis(var, other)
            if axis is not None and (repeats := _repeats(eqn, given, var, axis)):
                places[var] = _Place(axis, repeats)
            elif _is_used(var) and eqn.name not in _BODIES and not _cancels(eqn):
                return eqn
    return None


def _is_used(var: Var) -> bool:
    """`jnp.pad` takes the first example to repeat it no times."""
    moves = ("broadcast_in_dim", "reshape", "tile")
    return var.size > 0 and any(
        user is None or user.name not in moves or _is_used(user.output) for user in var.users
    )


def _acts_along(eqn: Equation, index: int, axis: int) -> bool:
    """Whether the step mixes along this axis of an operand, and may yet leave its size alone."""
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


def _repeats(eqn: Equation, given: dict[int, _Place], result: Var, axis: int) -> int:
    """How often the result's batch axis runs through the examples, or 0 if it shuffles them."""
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


def _follow_bodies(eqn: Equation, twin: Equation, given: dict[int, _Place]) -> Equation | None:
    bodies, others = (_listed(s.params[_BODIES[s.name]]) for s in (eqn, twin))
    if eqn.params.get("length") != twin.params.get("length"):
        # It is a loop over the examples, which they can cross only in what it carries along.
        body = bodies[0]
        is_sliced = any(body.in_avals[i].shape != eqn.inputs[i].shape for i in given)
        carries = any(a.shape == v.shape for a, v in zip(body.out_avals, eqn.outputs, strict=True))
        return eqn if is_sliced and carries else None
    for body, other in zip(bodies, others, strict=True):
        ours, theirs = ([Var(a.shape, a.dtype) for a in b.in_avals] for b in (body, other))
        if inner := _follow(
            flatten(body, ours)[0], flatten(other, theirs)[0], _places(ours, theirs)
        ):
            return inner
    return None


def _listed(bodies: Any) -> Sequence[Any]:
    return bodies if isinstance(bodies, tuple) else [bodies]


def _cancels(eqn: Equation) -> bool:
    """Whether it is a maximum that only steadies a softmax, as in `exp(x - x.max())`."""
    if eqn.name != "reduce_max":
        return False
    x, rng = eqn.inputs[0], np.random.default_rng(0)
    repeated = eqn.name, eqn.inputs, eqn.params
    for region in regions(x, works_along_rows):
        if eqn in region.eqns and region.result is not eqn.output:
            given = {x: rng.uniform(-1, 1, x.shape)}
            same = [s.output for s in region.eqns if (s.name, s.inputs, s.params) == repeated]
            maxima = (
                dict.fromkeys(same, rng.uniform(-300, 300, eqn.output.shape)) for _ in range(4)
            )
            found: Any = [probe(region.result, given | maximum) for maximum in maxima]
            if found[0] is not None and np.ptp(found[0]) and np.allclose(found, found[0], 0, 1e-9):
                return True
    return False
