"""Functions of each element alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.nodes import Nodes
from jaxquant._graph.kinds.activations import FUSED_BOUNDS
from jaxquant._tracing.primitives import (
    ELEMENTWISE,
    is_affine,
    is_reshape,
    unbroadcast,
)
from jaxquant._tracing.probing import erf, known_number, probe
from jaxquant._tracing.program import Step, Var, bind, evaluate
from jaxquant._tracing.regions import Region, regions
from jaxquant._tracing.reproducible import bind_reproducibly

_MAGNITUDES = np.concatenate([np.arange(0, 16, 1 / 64), np.geomspace(1e-6, 1e12, 128)])
_POINTS = np.concatenate([[-1], -_MAGNITUDES, _MAGNITUDES])
_CUBIC = math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3)
_NAMED: list[tuple[str, dict[str, Any], np.ndarray]] = [
    *(
        ("clip", {"min": low, "max": high}, _POINTS.clip(low, high))
        for low, high in (*FUSED_BOUNDS, (0.0, 1.0))
    ),
    ("sigmoid", {}, (1 + np.tanh(_POINTS / 2)) / 2),
    ("tanh", {}, np.tanh(_POINTS)),
    ("hard_swish", {}, _POINTS * np.clip(_POINTS + 3, 0, 6) / 6),
    ("gelu", {"approximate": True}, _POINTS * (1 + np.tanh(_CUBIC)) / 2),
    ("gelu", {"approximate": False}, _POINTS * (1 + erf(_POINTS / math.sqrt(2))) / 2),
]


def pointwise_regions(source: Var) -> list[Region]:
    def admits(step: Step) -> bool:
        has_scalars = all(var.varies or unbroadcast(var).size == 1 for var in step.inputs)
        return step.name in ELEMENTWISE and has_scalars and step.output.shape == source.shape

    return regions(source, admits)


def identify(region: Region) -> tuple[str, dict[str, Any]] | None:
    """The kind and options of the activation, if it has a name."""
    numbers = {var: known_number(var) for var in region.constants()}
    found = probe(region.result, numbers | {region.source: _POINTS})
    if found is None or any(step.name == "stop_gradient" for step in region.steps):
        return None
    slope = float(np.float32(-found[0]))
    leaky = "leaky_relu", {"negative_slope": slope}, np.where(_POINTS < 0, slope, 1) * _POINTS
    for kind, options, expected in _NAMED + [leaky] * (slope > 0):
        if np.allclose(found, expected, rtol=1e-6, atol=1e-6):
            return kind, options
    return None


def activation(nodes: Nodes, step: Step) -> bool:
    source = step.varying[0]
    region = next((r for r in pointwise_regions(source) if step in r.steps), None)
    if region is None or region.steps & nodes.taken:
        return False
    if all(is_affine(s) or is_reshape(s) or s.name == "stop_gradient" for s in region.steps):
        return False
    kind, options = identify(region) or ("table", {"function": _as_function(region)})
    layout = nodes.layout(source)
    node = nodes.give(region.result, layout, kind, [nodes.arrange(source, layout)], **options)
    if kind == "table":
        node.name, scalars = "activation_#", list(map(unbroadcast, region.constants()))
        node.constants = lambda read: {"constants": [jnp.reshape(read(v), ()) for v in scalars]}
    nodes.taken |= region.steps
    return True


def _as_function(region: Region) -> Callable[..., jax.Array]:
    def function(
        scalars: Sequence[Any], xs: Sequence[jax.Array], reproducibly: bool = False
    ) -> jax.Array:
        (x,) = xs
        values = {
            var: jnp.zeros_like(x, var.dtype) + scalar if var.dtype != bool else scalar
            for var, scalar in zip(region.constants(), scalars, strict=True)
        }
        values[region.source] = x.astype(region.source.dtype)
        return evaluate(region.result, values, bind_reproducibly if reproducibly else bind).astype(
            np.float32
        )

    return function
