"""An input of bytes that the function casts and scales: its bytes are codes as they come."""

from typing import NamedTuple

import numpy as np

from jaxquant._tracing.primitives import is_affine, long_axes, paired_axes
from jaxquant._tracing.probing import known_number, probe
from jaxquant._tracing.program import Step, Var
from jaxquant._types.qparams import MIN_SCALE, QParams


class Pixels(NamedTuple):
    value: Var  # that the bytes stand for
    order: list[int]  # of its long axes in the input
    params: QParams
    steps: list[Step]


def _moves(var: Var) -> tuple[list[Step], list[int]]:
    """The steps that move the bytes before their cast, and the order of the axes after them."""
    steps, order = list[Step](), long_axes(var)
    while (step := var.sole_user) is not None and step.output.size == var.size:
        is_reshape = step.name in (
            "reshape",
            "squeeze",
            "broadcast_in_dim",
        ) and not step.params.get("dimensions" if step.name == "reshape" else "")
        if step.name == "transpose":
            order = [step.params["permutation"].index(axis) for axis in order]
        elif is_reshape and (moved := paired_axes(var, step.output)) is not None:
            order = [moved[axis] for axis in order]
        elif is_reshape and order == sorted(order):
            order = long_axes(step.output)
        else:
            break
        steps, var = [*steps, step], step.output
    return steps, order


def find_pixels(var: Var) -> Pixels | None:
    if var.dtype not in (np.uint8, np.int8):
        return None
    steps, order = _moves(var)
    step, found, limits = (steps[-1].output if steps else var).sole_user, None, np.iinfo(var.dtype)
    if step is None or step.name != "convert_element_type" or not step.output.is_float:
        return None
    values: dict[Var, object] = {step.output: np.array([0.0, 1.0])}
    while (ends := probe(step.output, values)) is not None:
        offset, scale, steps = ends[0], ends[1] - ends[0], [*steps, step]
        if MIN_SCALE < scale < 2**64 and limits.min <= -offset / scale <= limits.max:
            # A zero point of 127.5 is rounded, as any layer's would be.
            params = QParams(scale, round(-offset / scale), var.dtype)
            found = Pixels(step.output, order, params, steps)
        if (step := step.output.sole_user) is None or not is_affine(step):
            break
        values |= {x: known_number(x) for x in step.inputs if not x.varies}
    return found
