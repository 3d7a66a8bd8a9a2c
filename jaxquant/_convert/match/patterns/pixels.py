"""This module finds inputs of bytes that the function casts and scales, which are already codes."""

from typing import NamedTuple

import numpy as np

from jaxquant._tracing.primitives import RESHAPES, is_affine, long_axes, paired_axes, transposes_too
from jaxquant._tracing.probing import known_number, probe
from jaxquant._tracing.program import Equation, Var
from jaxquant._types.qparams import MIN_SCALE, QParams


class Pixels(NamedTuple):
    value: Var  # the float value that the bytes stand for
    order: list[int]  # the order of that value's long axes in the input
    params: QParams
    eqns: list[Equation]


def _rearrangements(var: Var) -> tuple[list[Equation], list[int]]:
    """Returns the reshapes and transposes before the bytes' cast, and the axis order after them."""
    eqns, order = list[Equation](), long_axes(var)
    while (eqn := var.sole_user) is not None and eqn.output.size == var.size:
        is_reshape = eqn.name in RESHAPES and not transposes_too(eqn)
        if eqn.name == "transpose":
            order = [eqn.params["permutation"].index(axis) for axis in order]
        elif is_reshape and (axis_map := paired_axes(var, eqn.output)) is not None:
            order = [axis_map[axis] for axis in order]
        elif is_reshape and order == sorted(order):
            order = long_axes(eqn.output)
        else:
            break
        eqns, var = [*eqns, eqn], eqn.output
    return eqns, order


def find_pixels(var: Var) -> Pixels | None:
    """Returns the last value in an input's cast and scaling for which its bytes are valid codes."""
    if var.dtype not in (np.uint8, np.int8):
        return None
    eqns, order = _rearrangements(var)
    eqn, found, limits = (eqns[-1].output if eqns else var).sole_user, None, np.iinfo(var.dtype)
    if eqn is None or eqn.name != "convert_element_type" or not eqn.output.is_float:
        return None
    values: dict[Var, object] = {eqn.output: np.array([0.0, 1.0])}
    while (probed := probe(eqn.output, values)) is not None:
        offset, scale, eqns = probed[0], probed[1] - probed[0], [*eqns, eqn]
        if MIN_SCALE < scale < 2**64 and limits.min <= -offset / scale <= limits.max:
            # A zero point of 127.5 is rounded, as any layer's would be.
            params = QParams(scale, round(-offset / scale), var.dtype)
            found = Pixels(eqn.output, order, params, eqns)
        if (eqn := eqn.output.sole_user) is None or not is_affine(eqn):
            break
        values |= {x: known_number(x) for x in eqn.inputs if not x.varies}
    return found
