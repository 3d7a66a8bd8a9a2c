"""Rules for functions of each element alone, and for normalizations such as softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._model.analysis.nodes import Nodes
from jaxquant._model.analysis.primitives import (
    ELEMENTWISE,
    REDUCTIONS,
    is_reshape,
    long_axes,
    paired_axes,
    unbroadcast,
)
from jaxquant._model.analysis.probing import erf, known_number, probe
from jaxquant._model.analysis.program import Step, Var, bind, evaluate
from jaxquant._model.analysis.regions import Region, regions

# The clamps that devices fuse into a layer.
FUSED_BOUNDS = ((0.0, math.inf), (0.0, 6.0), (-1.0, 1.0))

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


def is_affine(step: Step) -> bool:
    """Whether it scales or shifts one varying value by a constant."""
    if step.name not in ("add", "sub", "mul", "div", "neg") or not step.output.is_float:
        return False
    x, *others = step.inputs if step.inputs[0].varies or step.name == "div" else step.inputs[::-1]
    return x.varies and x.shape == step.output.shape and not any(var.varies for var in others)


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
    def function(scalars: Sequence[Any], xs: Sequence[jax.Array], apply: Any = bind) -> jax.Array:
        (x,) = xs
        values = {
            var: jnp.zeros_like(x, var.dtype) + scalar if var.dtype != bool else scalar
            for var, scalar in zip(region.constants(), scalars, strict=True)
        }
        values[region.source] = x.astype(region.source.dtype)
        return evaluate(region.result, values, apply).astype(np.float32)

    return function


def normalization(nodes: Nodes, step: Step) -> bool:
    """Takes a softmax. Leaves others in float, since 8 bits cannot hold their statistics."""

    def admits(step: Step) -> bool:
        moves = ("broadcast_in_dim", "transpose")
        return step.name in ELEMENTWISE | REDUCTIONS or step.name in moves or is_reshape(step)

    def reduces(region: Region) -> bool:
        return any(step.name in REDUCTIONS for step in region.steps)

    source = step.varying[0]
    found = [region for region in regions(source, admits)[::-1] if step in region.steps]
    whole = [region for region in found if reduces(region) and region.result.size == source.size]
    for region in whole:
        if _softmax(nodes, region):
            return True
    for region in whole:
        entries = region.steps.intersection(source.users)
        starts_later = any(not reduces(prefix) and entries <= prefix.steps for prefix in found)
        if not starts_later and any(map(_is_delicate, region.steps)):
            nodes.reasons[step] = "normalization"
            return True
    return False


def _is_delicate(step: Step) -> bool:
    is_quotient = step.name == "div" and step.inputs[1].varies
    return is_quotient or step.name in ("sqrt", "rsqrt", "log", "pow")


def _softmax(nodes: Nodes, region: Region) -> bool:
    source = region.source
    x = np.random.default_rng(0).uniform(-8, 8, source.shape)
    y = probe(region.result, {source: x})
    moved = paired_axes(source, region.result)
    if moved is None or y is None or not (y > 0).all() or region.steps & nodes.taken:
        return False
    y = y.reshape(source.shape)
    for axis in long_axes(source):
        reals, logarithms = (a - a.mean(axis, keepdims=True) for a in (x, np.log(y)))
        beta = float(np.float32((reals * logarithms).sum() / (reals**2).sum()))
        if (
            beta > 1e-4
            and np.allclose(y.sum(axis), 1)
            and np.allclose(logarithms, beta * reals, atol=1e-4)
        ):
            layout = [group for group in nodes.layout(source) if group != (axis,)] + [(axis,)]
            logits = nodes.arrange(source, layout)
            layout = [tuple(moved[a] for a in group) for group in layout]
            nodes.give(region.result, layout, "softmax", [logits], beta=beta)
            nodes.taken |= region.steps
            return True
    return False
