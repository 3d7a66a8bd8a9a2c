"""This module matches layer, RMS and group normalization, however they are written.

The equations must be algebraic, with one square root. Two such functions are equal if they agree at
a few random points.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._convert.match.builder import Layout, Nodes
from jaxquant._convert.match.patterns.epilogue import by_channel
from jaxquant._convert.nodes import Read
from jaxquant._tracing.deriving import filled, replayed
from jaxquant._tracing.primitives import is_reshape, long_axes, paired_axes, varying_axes
from jaxquant._tracing.probing import known_number, probe
from jaxquant._tracing.program import Equation, Var, equations_to
from jaxquant._tracing.regions import Region
from jaxquant._tracing.reproducible import combine
from jaxquant._types.qparams import Shape

_ALGEBRAIC = {"add", "sub", "mul", "div", "neg", "square", "integer_pow", "pow", "sqrt", "rsqrt"}
_STRUCTURAL = {"broadcast_in_dim", "reduce_sum", "stop_gradient"}
_NEGLIGIBLE_FLOOR = 1e-10  # A lower bound this small on a variance or a length is ignored.
_SPREADS = 1e-4, 1.0, 300.0


class _Norm(NamedTuple):
    """The function `centred / (sqrt(variance + inner_epsilon) + outer_epsilon)`."""

    axes: tuple[int, ...]
    view: Shape  # the shape that has those axes, in which groups of channels have an axis
    centres: bool = True
    inner_epsilon: float = 0
    outer_epsilon: float = 0

    def centred(self, x: np.ndarray) -> np.ndarray:
        x = x.reshape(self.view)
        return x - x.mean(self.axes, keepdims=True) if self.centres else x

    def variance(self, x: np.ndarray) -> np.ndarray:
        return np.square(self.centred(x)).mean(self.axes, keepdims=True)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        deviation = np.sqrt(self.variance(x) + self.inner_epsilon)
        return (self.centred(x) / (deviation + self.outer_epsilon)).reshape(x.shape)


def _is_root(eqn: Equation) -> bool:
    is_power = eqn.name == "pow" and known_number(eqn.inputs[1]) in (0.5, -0.5)
    return is_power or eqn.name in ("sqrt", "rsqrt")


def _is_allowed(eqn: Equation) -> bool:
    if eqn.name == "max":
        floors = map(known_number, eqn.inputs)
        return any(n is not None and 0 <= n <= _NEGLIGIBLE_FLOOR for n in floors)
    if eqn.name == "select_n":
        return known_number(eqn.inputs[0]) is not None
    return eqn.name in _ALGEBRAIC | _STRUCTURAL or is_reshape(eqn)


def _reduced_axes(region: Region) -> tuple[int, ...] | None:
    """Returns the axes of the source that every sum reduces, or None if there is no such set."""
    found = set()
    for eqn in (eqn for eqn in region.eqns if eqn.name == "reduce_sum"):
        if (axis_map := paired_axes(eqn.inputs[0], region.source)) is None:
            return None
        found.add(tuple(sorted(axis_map[axis] for axis in eqn.params["axes"] if axis in axis_map)))
    return found.pop() or None if len(found) == 1 else None


def _outer_epsilon(root: Equation) -> float:
    after = root.output.sole_user
    while after is not None and is_reshape(after):
        after = after.output.sole_user
    if after is None or after.name != "add":
        return 0
    return math.fsum(known_number(var) or 0 for var in after.inputs)


def layer_norm(nodes: Nodes, region: Region) -> bool:
    """Matches a region as a layer or RMS normalization."""
    if not _may_be_norm(nodes, region) or (axes := _reduced_axes(region)) is None:
        return False
    if (found := _fit(region, _Norm(axes, region.source.shape), axes)) is None:
        return False
    layout = [group for group in nodes.layout(region.source) if not set(group) & set(axes)]
    _add_norm(
        nodes, region, found, [*layout, axes], "layer_norm" if found.norm.centres else "rms_norm"
    )
    return True


def group_norm(nodes: Nodes, region: Region) -> bool:
    """Matches a region that normalizes each group of channels over all other axes."""
    if not _may_be_norm(nodes, region):
        return False
    sizes = [eqn.output.size for eqn in region.eqns if eqn.name == "reduce_sum"]
    groups, shape = min(sizes, default=0), region.source.shape
    for axis in (
        a for a in reversed(long_axes(region.source)) if groups and shape[a] % groups == 0
    ):
        view = (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
        reduced = tuple(other for other in range(len(view)) if other != axis)
        if (found := _fit(region, _Norm(reduced, view), (axis,))) and found.norm.centres:
            layout = [group for group in nodes.layout(region.source) if group != (axis,)]
            _add_norm(nodes, region, found, [*layout, (axis,)], "group_norm", groups=groups)
            return True
    return False


def _may_be_norm(nodes: Nodes, region: Region) -> bool:
    has_one_root = sum(map(_is_root, region.eqns)) == 1
    keeps_axes = paired_axes(region.source, region.result) is not None
    is_free = not region.eqns & nodes.taken
    return has_one_root and keeps_axes and is_free and all(map(_is_allowed, region.eqns))


class _Fit(NamedTuple):
    """The normalization that a region was fitted to, and how to recover its gain and offset."""

    norm: _Norm
    statistics: dict[Var, float]  # With these fixed, the region applies only the gain and offset.
    correction: float  # what that gain must be multiplied by


def _fit(region: Region, norm: _Norm, channels: tuple[int, ...]) -> _Fit | None:
    """Finds the epsilons with which the region is `norm`, with its gain along `channels`."""
    source, roots = region.source, filter(_is_root, region.eqns)
    (root,), rng = roots, np.random.default_rng(0)
    x = rng.uniform(1, 2, source.shape) * rng.choice([-1, 1, 1], source.shape)
    radicands = [probe(root.inputs[0], {source: given}) for given in (0 * x, 0 * x + 1, x)]
    if any(radicand is None for radicand in radicands):
        return None
    at_zeros, at_ones, at_x = (float(np.ravel(radicand)[0]) for radicand in radicands)  # type: ignore[arg-type]
    norm = norm._replace(centres=abs(at_ones - at_zeros) < 1e-9)
    # The root may be that of a sum, or of a variance that divides by n - 1.
    factor, outer = (at_x - at_zeros) / norm.variance(x).flat[0], _outer_epsilon(root)
    if not (factor > 0 and at_zeros >= 0 and outer >= 0):
        return None
    epsilons = np.array([at_zeros / factor, outer / math.sqrt(factor)], np.float32).tolist()
    norm = norm._replace(inner_epsilon=epsilons[0], outer_epsilon=epsilons[1])
    statistics = {e.output: 0.0 for e in region.eqns if e.name == "reduce_sum"} | {root.output: 1.0}
    fit = _Fit(norm, statistics, (1 + outer) / math.sqrt(factor))
    return fit if _is_norm(region, fit, x, channels) else None


def _add_norm(
    nodes: Nodes, region: Region, fit: _Fit, layout: Layout, kind: str, **options: Any
) -> None:
    (source, _, result), (norm, statistics, correction) = region, fit
    axis_map = paired_axes(source, result) or {}
    result_layout = [tuple(axis_map[axis] for axis in group) for group in layout]
    options |= {"inner_epsilon": norm.inner_epsilon, "outer_epsilon": norm.outer_epsilon}
    node = nodes.give(result, result_layout, kind, [nodes.arrange(source, layout)], **options)

    def result_at(number: float) -> Var:
        given = {var: filled(var, n) for var, n in (statistics | {source: number}).items()}
        return replayed(equations_to([result], lambda v: v in given or not v.varies), given)[result]

    def constants(read: Read) -> dict[str, jax.Array]:
        offset, at_one = (
            by_channel(read(var), var, result, result_layout[-1]).astype(np.float32) for var in ends
        )
        gain = combine("mul", combine("sub", at_one, offset), correction)
        return {"gain": gain, "offset": offset}

    ends, node.constants = (result_at(0), result_at(1)), constants
    nodes.taken |= region.eqns


def _is_norm(region: Region, fit: _Fit, x: np.ndarray, channels: tuple[int, ...]) -> bool:
    """Checks that the region is the fit, with a gain and offset that vary only along `channels`."""
    norm, statistics, correction = fit
    rng, weights = np.random.default_rng(1), dict[Var, Any]()  # Weights get random values.
    for var in (var for var in region.constants() if probe(var, {}) is None):
        sizes = [size if axis in varying_axes(var) else 1 for axis, size in enumerate(var.shape)]
        weights[var] = np.broadcast_to(rng.uniform(0.5, 1.5, sizes), var.shape)

    def run(x: np.ndarray, given: Any = ()) -> Any:
        fixed = {var: np.full(var.shape, number) for var, number in dict(given).items()}
        y = probe(region.result, weights | fixed | {region.source: x})
        return np.full(x.shape, np.nan) if y is None else y.reshape(x.shape)

    offset = run(0 * x, statistics)
    gain = (run(0 * x + 1, statistics) - offset) * correction
    other_axes = tuple(axis for axis in long_axes(region.source) if axis not in channels)
    if any(np.ptp(vector, other_axes).any() for vector in (gain, offset)):
        return False
    return all(np.allclose(run(n * x), norm(n * x) * gain + offset, 1e-4, 1e-6) for n in _SPREADS)
