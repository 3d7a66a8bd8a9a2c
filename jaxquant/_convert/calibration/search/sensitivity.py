"""Estimates how much each rounding in a model adds to the error of its results.

An error `e` in a tensor changes a random combination of the results by about `g · e`, where `g` is
that combination's gradient. The mean square of this is the power of the error in the results. So
one backward pass through the float function measures every rounding at once. Products are added up
over the places of a channel before they are squared, since a channel's errors may all lean one way.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.adjustments import with_adjustments
from jaxquant._convert.calibration.sample import Sample
from jaxquant._convert.graph import NodeGraph, run_form
from jaxquant._convert.match.patterns.masks.fill_values import without_fills
from jaxquant._convert.nodes import Form, Node, walk
from jaxquant._convert.passes import typed_graph
from jaxquant._convert.scales import Choices, is_measured
from jaxquant._convert.typed import quantizations
from jaxquant._graph.kinds.products import is_pointwise, quantize_examples
from jaxquant._graph.loops import Loop, with_loops
from jaxquant._primitives.fake_quantize import fake_quantize

# The shares of its greatest magnitude at which a tensor may be clipped.
CLIPS = np.array([1, 0.7, 0.45, 0.25, 0.12, 0.05, 0.015], np.float32)
_MAX_CLIPPED = 0.01  # At most this share may be clipped, as a gradient misjudges large errors.
# The tensors of one backward pass hold at most `_MAX_SIZE` numbers, and all passes together take at
# most `_MAX_PRODUCTS` multiplications.
_MAX_SIZE, _MAX_PRODUCTS = 2**26, 2**36
_MIN_ROWS = 8  # A bias is corrected only from this many rows, as fewer would overfit the sample.


class Costs(NamedTuple):
    """What the roundings of one node add to the error, in units of the error that is allowed.

    Attributes:
        result: The cost of its result's codes, for each of `CLIPS`.
        dynamic: The cost of quantizing its input in each call instead.
        weights: The cost of its weights' codes, and that cost once its bias is corrected.
        bias: The mean error that its weights' codes give each channel.
        fills_range: Whether its result comes near the ends of its range on these examples.
    """

    result: Any
    dynamic: Any
    weights: Any
    bias: Any
    fills_range: Any


def _zero_costs(channels: int) -> Costs:
    return Costs(*(np.zeros(shape, np.float32) for shape in (len(CLIPS), (), 2, channels, ())))


def _effect(gradient: jax.Array, error: jax.Array) -> jax.Array:
    """Returns the power that an error in a tensor adds to the results, given its gradient."""
    terms = jnp.nan_to_num(gradient * error, posinf=0, neginf=0)
    return jnp.square(terms.sum(tuple(range(1, terms.ndim - 1)))).sum()


@jax.jit
def _costs_of_result(y: jax.Array, gradient: jax.Array, params: Any) -> tuple[Any, Any]:
    """Returns the cost for each of `CLIPS`, and 1 if `y` comes near the ends of its range."""
    steps = params.qtype.qmax - params.qtype.qmin
    low = (params.qtype.qmin - params.zero_point) * params.scale
    high = low + steps * params.scale
    peak = jnp.maximum(-low, high)

    def cost(share: jax.Array) -> jax.Array:
        least, most = jnp.maximum(low, -share * peak), jnp.minimum(high, share * peak)
        step = (most - least) / steps
        is_rare = (share == 1) | ((abs(y) > share * peak).mean() <= _MAX_CLIPPED)
        error = jnp.clip(jnp.round(y / step) * step, least, most) - y
        return jnp.where(is_rare, _effect(gradient, error), np.inf)

    return jax.lax.map(cost, CLIPS), (abs(y).max() > CLIPS[1] * peak).astype(np.float32)


@functools.partial(jax.jit, static_argnums=0)
def _pull_back(form: Form, constants: Any, weights: Any, xs: Any, gradients: Any) -> Any:
    """Returns the gradients of a node's inputs, and the costs of its product if it has weights."""
    backward = jax.vjp(lambda xs: jax.tree.leaves(form(constants, xs)), xs)[1]
    found: list[Any] = [
        g if x.dtype == np.float32 else None for x, g in zip(xs, *backward(gradients), strict=True)
    ]
    if weights is None:
        return found, {}
    (x,), w = xs, constants["w"]
    gradient = jax.vjp(form.clamp, form.before_clamp(constants, xs))[1](gradients[0])[0]
    error = form.before_clamp(
        {"w": fake_quantize(w, weights) - w, "bias": 0 * constants["bias"]}, xs
    )
    mean = error.mean(tuple(range(error.ndim - 1)), keepdims=True)
    by_rows = form.kind == "dense" or is_pointwise(w.shape, dict(form.options))
    rounded = quantize_examples(x.reshape(-1, x.shape[-1]) if by_rows else x, "asymmetric")
    return found, {
        "dynamic": _effect(found[0], rounded.dequantize().reshape(x.shape) - x),
        "weights": jnp.stack([_effect(gradient, error), _effect(gradient, error - mean)]),
        "bias": mean.ravel(),
    }


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _measured(form: Form, constants: Any, params: Any, xs: Any, costs: Costs) -> list[jax.Array]:
    """Runs a node in float. What comes back as the gradient of `costs` is the node's costs."""
    return xs if form.kind == "input" else run_form(constants, xs, form=form)


def _forward(form: Form, constants: Any, params: Any, xs: Any, costs: Costs) -> Any:
    ys = _measured(form, constants, params, xs, costs)
    return ys, (constants, params, xs, ys[0], costs)


def _backward(form: Form, saved: Any, gradients: Any) -> Any:
    constants, (result, weights), xs, y, costs = saved
    found = [None] * len(xs)
    if xs and form.kind != "input":
        # An operation without a derivative hides the nodes before it, which are then widened last.
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):
            found, own = _pull_back(form, constants, weights, xs, gradients)
            costs = costs._replace(**own)
    if result is not None:
        of_result, fills_range = _costs_of_result(y, gradients[0], result)
        costs = costs._replace(result=of_result, fills_range=fills_range)
    return None, None, found, costs


_measured.defvjp(_forward, _backward)


def _roundings(graph: NodeGraph, choices: Choices) -> dict[str, tuple[Any, Any]]:
    """Returns the parameters with which each node rounds its result, and its weights."""
    found, params = {}, quantizations(typed_graph(graph, choices))
    for node in graph.nodes:
        rounds = is_measured(node) or node.kind in ("avg_pool", "resize")
        result, weights = params[node.name].result, params[node.name].weights
        found[node.name] = result if rounds else None, weights if node.weights_shape else None
    return found


def _directions(sample: Sample, goals: np.ndarray, is_poor: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a random gradient for each result, with which the allowed error costs 1."""
    powers = {node.name: np.zeros(node.shape[1:]) for node in sample.results}
    for criterion, goal, counts in zip(sample.criteria, goals, is_poor, strict=True):
        y, channel = sample.tensors[criterion.result], criterion.channel
        if channel is None:
            y = without_fills(y, y)[0].astype(np.float64)
            powers[criterion.result] += 10 ** (goal / 10) / max(np.square(y).sum(), 1e-60)
        elif counts:
            total = channel.size**2 * y.size / y.shape[channel.axis]
            place: Any = (*[slice(None)] * (channel.axis - 1), channel.number)
            powers[criterion.result][place] += 10 ** (goal / 10) / total
    rng = np.random.default_rng(0)
    return {
        name: (np.sqrt(power) * rng.choice([-1, 1], sample.tensors[name].shape)).astype(np.float32)
        for name, power in powers.items()
    }


def measure_costs(
    graph: NodeGraph, choices: Choices, sample: Sample, goals: np.ndarray, is_poor: np.ndarray
) -> dict[str, Costs]:
    """Returns the costs of each node that gives real numbers, with these choices.

    Args:
        goals: The ratio in decibels that each criterion of the sample should reach.
        is_poor: Whether each criterion misses its goal. A channel counts only if it does.
    """
    params, directions = _roundings(graph, choices), _directions(sample, goals, is_poor)
    constants = with_adjustments(graph, choices).constants(())
    size = sum(math.prod(node.shape) for node in graph.nodes)
    products = sum(node.products for node in graph.nodes) + 1
    wanted = int(np.clip(_MAX_PRODUCTS // products, 1, sample.size))
    passes = -(-wanted // max(_MAX_SIZE // size, 1))
    count = wanted // passes
    # The last examples of the sample are those in which a rare channel fires.
    chosen = np.roll(np.arange(sample.size), count * passes // 2)[: count * passes]

    def of_examples(examples: np.ndarray) -> dict[str, Costs]:
        def take(tensor: np.ndarray) -> np.ndarray:
            return tensor.reshape(sample.size, -1, *tensor.shape[1:])[examples].reshape(
                -1, *tensor.shape[1:]
            )

        def results(costs: dict[str, Costs]) -> dict[str, jax.Array]:
            def compute(node: Node, xs: list[jax.Array]) -> Sequence[jax.Array]:
                xs = [jnp.asarray(take(sample.tensors[node.name]))] if node.kind == "input" else xs
                form = dataclasses.replace(node.form, stops_gradient=False)
                if node.name not in costs:
                    given = jax.lax.stop_gradient(xs)
                    return (
                        given
                        if node.kind == "input"
                        else run_form(constants[node.name], given, form=form)
                    )
                return _measured(
                    form, constants[node.name], params[node.name], xs, costs[node.name]
                )

            run = walk(graph.nodes, compute, is_eager=False)
            return {node.name: ys[0] for node, ys in run if node.name in directions}

        backward = jax.vjp(results, zeros)[1]
        return jax.device_get(backward(jax.tree.map(take, directions))[0])

    zeros = {
        x.name: _zero_costs(x.shape[-1]) for x in graph.nodes if x.is_real or x.kind == "float"
    }
    total = jax.tree.map(
        lambda *parts: np.sum(parts, 0), *map(of_examples, np.split(chosen, passes))
    )
    return _for_whole_sample(graph, total, sample.size / len(chosen), passes, len(chosen))


def _for_whole_sample(
    graph: NodeGraph, total: dict[str, Costs], gain: float, passes: int, examples: int
) -> dict[str, Costs]:
    """Scales the sums over all passes, and adds a pool's rounding to that of its input."""
    found: dict[str, Costs] = {}
    # The costs of a node in a loop are sums over its steps, and so its mean error is too.
    in_loops = {
        x.name for item in with_loops(graph.nodes) if isinstance(item, Loop) for x in item.body
    }
    for node in (node for node in graph.nodes if node.name in total):
        result, dynamic, weights, bias, fills = total[node.name]
        has_mean = examples * math.prod(node.shape[:-1]) >= _MIN_ROWS and node.name not in in_loops
        bias = bias / passes if has_mean else 0 * bias
        found[node.name] = Costs(gain * result, gain * dynamic, gain * weights, bias, fills > 0)
        if node.origin is not node and node.origin.name in found:
            found[node.origin.name].result[:] += gain * result
    return found
