"""Softmax along one axis, however it is written.

Values can only propose one: a clamp, a prior or a tanh before it may fit any sample. Its structure
must then show that each result is `exp(beta * x)` times a factor that the whole row shares.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxquant._convert.nodes import Nodes
from jaxquant._tracing.primitives import (
    REDUCTIONS,
    is_reshape,
    long_axes,
    paired_axes,
    varying_axes,
)
from jaxquant._tracing.probing import probe
from jaxquant._tracing.program import Step, Var
from jaxquant._tracing.regions import Region

# The middles and half widths of the exponents for which the rows must add up to 1.
_EXPONENTS = (0, 1e-3), (0, 300), (-300, 8), (300, 8)


def softmax(nodes: Nodes, region: Region) -> bool:
    source, moved = region.source, paired_axes(region.source, region.result)
    if moved is None or region.steps & nodes.taken:
        return False
    proposed = _proposals(region)
    for axis, beta in proposed.items():
        term = _term_of_result(region, axis)
        if (
            term
            and term.is_exponential
            and term.axis == moved[axis]
            and _adds_up(region, axis, beta)
        ):
            layout = [group for group in nodes.layout(source) if group != (axis,)] + [(axis,)]
            logits = nodes.arrange(source, layout)
            layout = [tuple(moved[a] for a in group) for group in layout]
            node = nodes.give(region.result, layout, "softmax", [logits], beta=beta)
            node.stops_gradient = term.stops_gradient
            nodes.taken |= region.steps
            return True
    if proposed and nodes.reading == "first release":
        # It took these steps for a softmax, so its scales have none for what they really are.
        nodes.locate(region.result).node.first_name = "softmax_#"
        nodes.taken |= region.steps
        return True
    return False


def _proposals(region: Region) -> dict[int, float]:
    """The axes along which a sample looks like a softmax, each with its beta."""
    x = np.random.default_rng(0).uniform(-8, 8, region.source.shape)
    y, found = probe(region.result, {region.source: x}), {}
    if y is None or not (y > 0).all():
        return {}
    for axis in long_axes(region.source):
        if np.allclose((y := y.reshape(x.shape)).sum(axis), 1):
            reals, logarithms = (a - a.mean(axis, keepdims=True) for a in (x, np.log(y)))
            beta = float(np.float32((reals * logarithms).sum() / (reals**2).sum()))
            if beta > 1e-4 and np.allclose(logarithms, beta * reals, atol=1e-4):
                found[axis] = beta
    return found


def _adds_up(region: Region, axis: int, beta: float) -> bool:
    """Whether the factor of each row is the one that normalizes it."""
    unit = np.random.default_rng(1).uniform(-1, 1, region.source.shape)
    for middle, width in _EXPONENTS:
        y = probe(region.result, {region.source: (middle + width * unit) / beta})
        if y is None or not np.allclose(y.reshape(unit.shape).sum(axis), 1):
            return False
    return True


class _Term(NamedTuple):
    """A value that is `beta * x + c`, or the exponential of that, where a row shares its `c`."""

    axis: int  # along which its rows lie
    is_exponential: bool | None  # None if it is neither, and so of use only to a reduction
    stops_gradient: bool = False


def _term_of_result(region: Region, axis: int) -> _Term | None:
    terms = {region.source: _Term(axis, False)}  # a value without one is shared by each row
    for step in sorted(region.steps, key=lambda step: step.index):
        given = [terms[var] for var in step.inputs if var in terms]
        if not given or (step.name in REDUCTIONS and given[0].axis in step.params["axes"]):
            continue
        moved = _moved_axis(step, given[0].axis)
        if moved is None or len({term.axis for term in given}) > 1:
            return None
        stops = step.name == "stop_gradient" or all(term.stops_gradient for term in given)
        terms[step.output] = _Term(moved, _is_exponential(step, terms, given[0].axis), stops)
    return terms.get(region.result)


def _moved_axis(step: Step, axis: int) -> int | None:
    before, after = step.inputs[0].shape, step.output.shape
    if step.name == "transpose":
        return step.params["permutation"].index(axis)
    if step.name == "broadcast_in_dim":
        return step.params["broadcast_dimensions"][axis]
    if step.name in REDUCTIONS:
        return axis - sum(other < axis for other in step.params["axes"])
    if is_reshape(step):
        wanted = math.prod(before[:axis]), before[axis]
        return next((i for i, n in enumerate(after) if (math.prod(after[:i]), n) == wanted), None)
    return axis


def _is_exponential(step: Step, terms: dict[Var, _Term], axis: int) -> bool | None:
    forms = {terms[var].is_exponential for var in step.inputs if var in terms}
    others = [var for var in step.inputs if var not in terms]
    if len(forms) > 1 or None in forms or not all(_is_shared(var, axis) for var in others):
        return None
    (form,), is_numerator = forms, step.inputs[0] in terms
    if is_reshape(step) or step.name in ("transpose", "stop_gradient"):
        return form
    if form:
        is_power = step.name in ("integer_pow", "pow", "sqrt", "square") and is_numerator
        return True if is_power or step.name in ("mul", "div") else {"log": False}.get(step.name)
    is_gain = step.name == "mul" or (step.name == "div" and is_numerator)
    is_fixed = len(others) == 1 and not others[0].varies and _is_uniform(others[0], None)
    if step.name in ("add", "sub", "neg") or (is_gain and is_fixed):
        return False
    return True if step.name == "exp" else None


def _is_shared(var: Var, axis: int) -> bool:
    return axis not in varying_axes(var) or (not var.varies and _is_uniform(var, axis))


def _is_uniform(constant: Var, axis: int | None) -> bool:
    values = probe(constant, {})
    return values is not None and not np.ptp(values, axis).any()
