"""An input of bytes that the function casts and scales: its bytes are codes as they come."""

import numpy as np

from jaxquant._convert.placing import Nodes
from jaxquant._tracing.primitives import is_affine
from jaxquant._tracing.probing import known_number, probe
from jaxquant._tracing.program import Var
from jaxquant._types.qparams import MIN_SCALE, QParams


def take_pixels(nodes: Nodes, var: Var) -> tuple[Var, QParams | None]:
    """The value that the input's tensor holds, and its parameters if `var` is such bytes."""
    step, params = var.sole_user, None
    if nodes.reading.first_kinds or var.dtype not in (np.uint8, np.int8) or step is None:
        return var, None
    if step.name != "convert_element_type" or not step.output.is_float:
        return var, None
    result, limits, steps = var, np.iinfo(var.dtype), [step]
    values = {step.output: np.array([0, 1], np.float64)}
    while (found := probe(step.output, values)) is not None:
        offset, scale = found[0], found[1] - found[0]
        if MIN_SCALE < scale < 2**64 and limits.min <= -offset / scale <= limits.max:
            # A zero point of 127.5 is rounded, as any layer's would be.
            result, params = step.output, QParams(scale, round(-offset / scale), var.dtype)
            nodes.taken.update(steps)
        if (step := step.output.sole_user) is None or not is_affine(step):
            break
        values |= {x: known_number(x) for x in step.inputs if not x.varies}  # type: ignore[misc]
        steps.append(step)
    return result, params
