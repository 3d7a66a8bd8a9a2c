"""This module matches a softmax or log-softmax along one axis, however it is written.

Sampled values can only suggest one, since a clamp, a prior or a tanh before it may fit any sample.
The equations must then show that each result is `exp(beta * x)` times a factor that its row shares.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxquant._convert.match.builder import Layout, Nodes
from jaxquant._convert.nodes import Node
from jaxquant._tracing.primitives import (
    REDUCTIONS,
    is_reshape,
    long_axes,
    paired_axes,
    varying_axes,
    works_along_rows,
)
from jaxquant._tracing.probing import probe
from jaxquant._tracing.program import Equation, Var
from jaxquant._tracing.regions import Region, regions

# The rows must add up to 1 for exponents in these ranges, each given by its middle and half width.
_EXPONENTS = (0, 1e-3), (0, 300), (-300, 8), (300, 8)


class Softmax(NamedTuple):
    region: Region
    axis: int
    beta: float
    stops_gradient: bool
    kind: str = "softmax"


def whole_regions(source: Var) -> list[Region]:
    """Returns the regions that reduce `source` and end in a value of its size, smallest first."""
    return [
        region
        for region in regions(source, works_along_rows)[::-1]
        if region.result.size == source.size and any(e.name in REDUCTIONS for e in region.eqns)
    ]


def find_softmax(nodes: Nodes, source: Var) -> Softmax | None:
    found = (_as_softmax(nodes, region, "softmax") for region in whole_regions(source))
    return next(filter(None, found), None)


def _as_softmax(nodes: Nodes, region: Region, kind: str) -> Softmax | None:
    axis_map, is_log = paired_axes(region.source, region.result), kind == "log_softmax"
    names, needed = {eqn.name for eqn in region.eqns}, {"exp", "log"} if is_log else {"exp"}
    if axis_map is None or region.eqns & nodes.taken or not needed <= names:
        return None
    for axis, beta in proposals(region, is_log).items():
        term = _term_of_result(region, axis)
        if term is None or (term.axis, term.is_exponential) != (axis_map[axis], not is_log):
            continue
        if _adds_up(region, axis, beta, is_log):
            return Softmax(region, axis, beta, term.stops_gradient, kind)
    return None


def give_softmax(nodes: Nodes, softmax: Softmax, logits: Var) -> tuple[Node, Layout]:
    """Adds a softmax of `logits` in place of the region's source. Returns it and their layout."""
    region, axis, beta, stops_gradient, kind = softmax
    axis_map = paired_axes(region.source, region.result) or {}
    layout = [group for group in nodes.layout(logits) if group != (axis,)] + [(axis,)]
    result_layout = [tuple(axis_map[a] for a in group) for group in layout]
    inputs = [nodes.arrange(logits, layout)]
    node = nodes.give(region.result, result_layout, kind, inputs, beta=beta)
    node.stops_gradient = stops_gradient
    nodes.taken |= region.eqns
    return node, layout


def softmax(nodes: Nodes, region: Region, kind: str = "softmax") -> bool:
    if found := _as_softmax(nodes, region, kind):
        give_softmax(nodes, found, region.source)
    return found is not None


def _probabilities(region: Region, x: np.ndarray, is_log: bool) -> np.ndarray | None:
    y = probe(region.result, {region.source: x})
    with np.errstate(all="ignore"):
        return np.exp(y) if is_log and y is not None else y


def proposals(region: Region, is_log: bool) -> dict[int, float]:
    """Returns the axes along which a random sample looks like a softmax, each with its beta."""
    x = np.random.default_rng(0).uniform(-8, 8, region.source.shape)
    y, found = _probabilities(region, x, is_log), {}
    if y is None or not (y > 0).all():
        return {}
    for axis in long_axes(region.source):
        if np.allclose((y := y.reshape(x.shape)).sum(axis), 1):
            logits, logarithms = (a - a.mean(axis, keepdims=True) for a in (x, np.log(y)))
            beta = float(np.float32((logits * logarithms).sum() / (logits**2).sum()))
            if beta > 1e-4 and np.allclose(logarithms, beta * logits, atol=1e-4):
                found[axis] = beta
    return found


def _adds_up(region: Region, axis: int, beta: float, is_log: bool) -> bool:
    """Checks that each row adds up to 1, and so that its shared factor normalizes it."""
    unit = np.random.default_rng(1).uniform(-1, 1, region.source.shape)
    for middle, width in _EXPONENTS:
        y = _probabilities(region, (middle + width * unit) / beta, is_log)
        if y is None or not np.allclose(y.reshape(unit.shape).sum(axis), 1):
            return False
    return True


class _Term(NamedTuple):
    """A value that is `beta * x + c`, or the exponential of that, where a row shares its `c`."""

    axis: int  # the axis along which its rows lie
    is_exponential: bool | None  # None if it is neither form, so only a reduction may read it
    stops_gradient: bool = False


def _term_of_result(region: Region, axis: int) -> _Term | None:
    """Returns the form of the region's result, by following rows along `axis` through it."""
    terms = {region.source: _Term(axis, False)}  # A value without a term is constant in a row.
    for eqn in sorted(region.eqns, key=lambda eqn: eqn.index):
        given = [terms[var] for var in eqn.inputs if var in terms]
        if not given or (eqn.name in REDUCTIONS and given[0].axis in eqn.params["axes"]):
            continue
        new_axis = _axis_after(eqn, given[0].axis)
        if new_axis is None or len({term.axis for term in given}) > 1:
            return None
        stops = eqn.name == "stop_gradient" or all(term.stops_gradient for term in given)
        terms[eqn.output] = _Term(new_axis, _is_exponential(eqn, terms, given[0].axis), stops)
    return terms.get(region.result)


def _axis_after(eqn: Equation, axis: int) -> int | None:
    before, after = eqn.inputs[0].shape, eqn.output.shape
    if eqn.name == "transpose":
        return eqn.params["permutation"].index(axis)
    if eqn.name == "broadcast_in_dim":
        return eqn.params["broadcast_dimensions"][axis]
    if eqn.name in REDUCTIONS:
        return axis - sum(other < axis for other in eqn.params["axes"])
    if is_reshape(eqn):
        wanted = math.prod(before[:axis]), before[axis]
        return next((i for i, n in enumerate(after) if (math.prod(after[:i]), n) == wanted), None)
    return axis


def _is_exponential(eqn: Equation, terms: dict[Var, _Term], axis: int) -> bool | None:
    """Returns whether the result of `eqn` is exponential (True), linear (False) or neither."""
    forms = {terms[var].is_exponential for var in eqn.inputs if var in terms}
    others = [var for var in eqn.inputs if var not in terms]
    if len(forms) > 1 or None in forms or not all(_is_shared(var, axis) for var in others):
        return None
    (form,), is_numerator = forms, eqn.inputs[0] in terms
    if is_reshape(eqn) or eqn.name in ("transpose", "stop_gradient"):
        return form
    if form:
        is_power = eqn.name in ("integer_pow", "pow", "sqrt", "square") and is_numerator
        return True if is_power or eqn.name in ("mul", "div") else {"log": False}.get(eqn.name)
    is_gain = eqn.name == "mul" or (eqn.name == "div" and is_numerator)
    is_fixed = len(others) == 1 and not others[0].varies and _is_uniform(others[0], None)
    if eqn.name in ("add", "sub", "neg") or (is_gain and is_fixed):
        return False
    return True if eqn.name == "exp" else None


def _is_shared(var: Var, axis: int) -> bool:
    return axis not in varying_axes(var) or (not var.varies and _is_uniform(var, axis))


def _is_uniform(constant: Var, axis: int | None) -> bool:
    values = probe(constant, {})
    return values is not None and not np.ptp(values, axis).any()
