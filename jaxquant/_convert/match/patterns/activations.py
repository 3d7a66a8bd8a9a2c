"""This module matches elementwise functions, as named activations or as lookup tables."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.match.builder import Nodes
from jaxquant._graph.kinds.activations import FUSED_BOUNDS
from jaxquant._tracing.primitives import ELEMENTWISE, is_affine, is_reshape, unbroadcast
from jaxquant._tracing.probing import erf, known_number, probe
from jaxquant._tracing.program import Equation, Var, bind, lines_of
from jaxquant._tracing.regions import Region, regions
from jaxquant._tracing.reproducible import bind_reproducibly
from jaxquant._tracing.routine import Routine

TOLERANCE = 1e-6
# A few points tell which activation a function may be.
_MAGNITUDES = np.concatenate([np.arange(0, 16, 1 / 64), np.geomspace(1e-6, 1e12, 128)])
_FEW_POINTS = np.concatenate([[-1], -_MAGNITUDES, _MAGNITUDES])
# It must then match at many more, which lie as densely as the greatest codes of any 8-bit range.
_OCTAVES = 2.0 ** np.concatenate([np.arange(-60, -12), np.arange(-12, 20, 1 / 128), range(20, 40)])
_MANY_POINTS = np.concatenate([-_OCTAVES[::-1], [0], _OCTAVES])


def _clip(low: float, high: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: x.clip(low, high)


def _tanh_gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))) / 2


_NAMED: list[tuple[str, dict[str, Any], Callable[[np.ndarray], np.ndarray]]] = [
    *(("clip", {"min": a, "max": b}, _clip(a, b)) for a, b in (*FUSED_BOUNDS, (0.0, 1.0))),
    ("sigmoid", {}, lambda x: (1 + np.tanh(x / 2)) / 2),
    ("tanh", {}, np.tanh),
    ("hard_swish", {}, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    ("silu", {}, lambda x: x * (1 + np.tanh(x / 2)) / 2),
    ("gelu", {"approximate": True}, _tanh_gelu),
    ("gelu", {"approximate": False}, lambda x: x * (1 + erf(x / math.sqrt(2))) / 2),
]


class Named(NamedTuple):
    kind: str
    options: dict[str, Any]
    slack: float  # by how much the function differs from the named activation, beyond rounding


def pointwise_regions(source: Var) -> list[Region]:
    """Returns the elementwise regions of `source` whose constants are scalars, largest first."""

    def admits(eqn: Equation) -> bool:
        has_scalars = all(var.varies or unbroadcast(var).size == 1 for var in eqn.inputs)
        return eqn.name in ELEMENTWISE and has_scalars and eqn.output.shape == source.shape

    return regions(source, admits)


def identify(region: Region, nodes: Nodes) -> Named | None:
    """Returns the named activation that the region computes, or None if there is none."""
    numbers = {var: known_number(var) for var in region.constants()}
    found = probe(region.result, numbers | {region.source: _FEW_POINTS})
    if found is None or any(eqn.name == "stop_gradient" for eqn in region.eqns):
        return None
    slope = float(np.float32(-found[0]))
    leaky = "leaky_relu", {"negative_slope": slope}, lambda x: np.where(x < 0, slope, 1) * x
    for kind, options, function in [*_NAMED, leaky] if slope > 0 else _NAMED:
        if np.allclose(found, function(_FEW_POINTS), TOLERANCE, TOLERANCE):
            x = _test_points(region, numbers)
            expected = function(x)
            error = abs(probe(region.result, numbers | {region.source: x}) - expected)
            excess = error - TOLERANCE * np.maximum(abs(x), abs(expected))
            slack = float(np.nan_to_num(excess, nan=np.inf).max(initial=0))
            limit = 0 if nodes.options.exact_activations else nodes.patterns.tolerance
            return Named(kind, options, slack) if slack <= limit else None
    return None


def _test_points(region: Region, numbers: dict[Var, Any]) -> np.ndarray:
    """Returns dense points plus likely kinks and jumps, where operands cross zero or each other."""
    x = _MANY_POINTS
    probe(region.result, values := numbers | {region.source: x})
    roots = []
    for eqn in region.eqns:
        operands = [np.broadcast_to(np.float64(values[var]), x.shape) for var in eqn.inputs]
        with np.errstate(all="ignore"):
            for y in [*operands, *np.diff(operands, axis=0)]:
                i = np.flatnonzero(np.sign(y[:-1]) * np.sign(y[1:]) < 0)
                roots.append(x[i] + (x[i + 1] - x[i]) * y[i] / (y[i] - y[i + 1]))
    found = np.unique(np.nan_to_num(np.concatenate(roots)))
    return np.concatenate([x, found, (found[1:] + found[:-1]) / 2])


def activation(nodes: Nodes, eqn: Equation, accepts: Callable[[str], bool] = bool) -> bool:
    """Matches an elementwise function, if `accepts` takes the kind of layer that it would be."""
    source = eqn.varying[0]
    region = next((r for r in pointwise_regions(source) if eqn in r.eqns), None)
    if region is None or region.eqns & nodes.taken:
        return False
    if all(is_affine(e) or is_reshape(e) or e.name == "stop_gradient" for e in region.eqns):
        return False
    function = _Pointwise(Routine([source, *region.constants()], [region.result]))
    named, table = identify(region, nodes), Named("table", {"function": function}, 0)
    is_silu = named is not None and named.kind == "silu"
    kind, options, slack = table if is_silu else named or table
    if not accepts(kind):
        return False
    layout = nodes.layout(source)
    node = nodes.give(region.result, layout, kind, [nodes.arrange(source, layout)], **options)
    node.slack, node.is_silu = slack, is_silu
    if kind == "table":
        node.lines = lines_of(sorted(region.eqns, key=lambda eqn: eqn.index))
        node.name, scalars = "activation_#", list(map(unbroadcast, region.constants()))
        node.constants = lambda read: {"constants": [jnp.reshape(read(v), ()) for v in scalars]}
    nodes.taken |= region.eqns
    return True


@dataclasses.dataclass(frozen=True)
class _Pointwise:
    """The function that a lookup table is made from. It takes an array of any shape."""

    routine: Routine

    def __call__(
        self, scalars: Sequence[Any], xs: Sequence[jax.Array], reproducibly: bool = False
    ) -> jax.Array:
        (x,), (source, *constants) = xs, self.routine.inputs
        values = [
            jnp.zeros_like(x, var.dtype) + scalar if var.dtype != bool else scalar
            for var, scalar in zip(constants, scalars, strict=True)
        ]
        apply = bind_reproducibly if reproducibly else bind
        return self.routine([x.astype(source.dtype), *values], apply)[0].astype(np.float32)
