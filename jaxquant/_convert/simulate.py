"""Computes exactly the numbers of the converted model, with gradients for training."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxquant._convert.lower import integer_arrays, run_layer
from jaxquant._convert.nodes import Form, Node, walk, weights_key
from jaxquant._convert.passes import typed_graph
from jaxquant._convert.scales import Scales, check_scales, target_of
from jaxquant._convert.typed import quantizations
from jaxquant._convert.weight_scale import settle
from jaxquant._graph.kind import Quantization
from jaxquant._graph.kinds import KINDS
from jaxquant._legacy.scales import matched_to_scales
from jaxquant._primitives.fake_quantize import fake_quantize
from jaxquant._runtime.sharding import vary_alike
from jaxquant._tracing.examples import trace_example
from jaxquant._tracing.functions import (
    Call,
    Function,
    arrays_of,
    as_input,
    check_function,
    is_array,
    with_arrays,
)
from jaxquant._tracing.noise import greatest_gain
from jaxquant._tracing.reproducible import with_gradient_of
from jaxquant._types.arguments import as_flag
from jaxquant._types.qarray import QArray


def simulate(
    fn: Function, scales: Scales, *, strict: bool = False, target: str | None = None
) -> Callable[..., Any]:
    """Returns a function like `fn` for quantization-aware training, which runs integer layers.

    Its float32 result is exactly the dequantized result of `convert` on the same weights, apart
    from the last bits of layers that run in float. Its gradients are straight-through in the
    weights and the input, and LSQ in `scales`. NaN in the weights, or in an example, makes the
    result NaN.

    Arguments after `weights` and `x` go to `fn`, such as a key and a flag for dropout. Arrays among
    them are traced, and anything else is static.

    Args:
        fn: The function that `calibrate` took, or the same with dropout.
        scales: What `calibrate` gave. To train them, call `simulate` inside the loss.
        strict: Whether an operator that has no integer layer is an error, or runs in float.
        target: The runtime whose integers it computes, as for `convert`.
    """
    check_function(fn)
    checked = check_scales(scales)
    options = as_flag("strict", strict), target_of(checked, target)

    def simulated(weights: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        # A flag may come from NumPy.
        extras = jax.tree.map(lambda a: a.item() if isinstance(a, np.bool_) else a, (args, kwargs))
        structure: Any
        leaves, structure = jax.tree.flatten((weights, extras))
        others = [_ARRAY if is_array(leaf) else leaf for leaf in leaves]
        key = (_identity(fn), structure, *map(_identity, others))
        static = _Static(key, fn, structure.unflatten(others))
        return _simulate(arrays_of(leaves), checked, as_input("x", x), static, *options)

    return simulated


_ARRAY = np.zeros(())  # stands for each array, so that the cache of `jit` holds no weights


@dataclasses.dataclass(frozen=True)
class _Static:
    """The static argument of `_simulate`. It keeps alive the objects whose ids are in its key."""

    key: Hashable
    fn: Function = dataclasses.field(compare=False)
    arguments: Any = dataclasses.field(compare=False)


def _identity(value: Any) -> Any:
    """Returns a cache key that compares numbers and strings by value, and others by identity."""
    if isinstance(value, int | float | str):
        return type(value), value
    is_method = hasattr(value, "__func__")  # made anew by each look-up
    return (id(value.__self__), id(value.__func__)) if is_method else id(value)


class _Tensor(NamedTuple):
    held: jax.Array  # what the converted model holds: codes, floats or plain integers
    floats: jax.Array  # the same numbers, with gradients


class _Checks(NamedTuple):
    """Flags that are NaN where quantization hid a NaN in the weights or in a row, and else zero."""

    of_weights: list[jax.Array]
    of_rows: list[jax.Array]


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _simulate(
    arrays: Sequence[Any], scales: Scales, x: Any, static: _Static, strict: bool, target: str
) -> Any:
    weights, extras = with_arrays(static.arguments, arrays)
    example = trace_example(Call(static.fn, weights, x, extras), is_training=True)
    matched = matched_to_scales(example, x, scales, strict)
    graph = typed_graph(matched.graph, matched.choices, target)
    read, inputs = graph.reader(arrays), graph.tensors(x)
    gains = {node.name: greatest_gain(node.dropout, read) for node in graph.nodes if node.dropout}
    constants: dict[str, dict[str, Any]] = {
        node.name: node.constants(read) if node.constants else {} for node in graph.nodes
    }
    params = quantizations(graph, gains)
    of_weights: list[jax.Array] = []
    of_examples: list[jax.Array] = []

    def run(node: Node, xs: list[_Tensor]) -> list[Any]:
        given = [_Tensor(*[inputs[node.name]] * 2)] if node.kind == "input" else xs
        return _layer(constants[node.name], params[node.name], given, node.form, target)

    found = {}
    for node, (tensor, *others) in walk(graph.nodes, run, is_eager=False):
        found[node.name] = tensor.floats
        for checks in others[-1:]:
            of_weights += [check.sum() if check.ndim else check for check in checks.of_weights]
            of_examples += [
                c.reshape(c.shape[0] // node.shape[0], -1 if c.size else 0).sum(1)
                for c in checks.of_rows
            ]
    # XLA would take a pass over the whole program for each link of a chain of sums.
    factors = jnp.stack([np.float32(1), *of_weights]).sum(keepdims=True)
    factors = factors + jnp.stack(of_examples).sum(0) if of_examples else factors
    for node in dict.fromkeys(node for node in graph.outputs if node.is_real):
        y = found[node.name]
        by_example = y.reshape(y.shape[0] // node.shape[0], *node.shape)
        found[node.name] = (by_example * factors.reshape(-1, *[1] * y.ndim)).reshape(y.shape)
    return graph.result(found)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _layer(
    constants: Any, params: Quantization, inputs: list[_Tensor], form: Form, target: str
) -> list[Any]:
    """Returns a layer's exact results with its float form's gradients, and then its `_Checks`."""
    checks: list[Any] = []
    of_rows = []
    if form.has_integer_weights:
        params, *checks = settle(constants["w"], constants["bias"], params)
    elif (form.gives_codes and not form.in_float) or params.weights is not None:
        checks = [_nan_in(leaf) for leaf in jax.tree.leaves(constants)]
    frozen, held = stop_gradient(params), stop_gradient([x.held for x in inputs])
    arrays = integer_arrays(form, stop_gradient(constants), frozen)
    # On a GPU, a separate output stage on shared sums is faster than computing the product twice.
    shares_sums = form.has_integer_weights and jax.default_backend() == "gpu"
    exact_form = _with_options(form, shares_sums=True) if shares_sums else form
    results = run_layer(exact_form, arrays, frozen, held, target)

    if params.weights is not None:
        key = weights_key(form.kind)
        constants = constants | {key: fake_quantize(constants[key], params.weights)}
    xs = [x.floats for x in inputs]
    if "dynamic" in dict(form.options):
        of_rows.append(_nan_in(xs[0], tuple(range(1, xs[0].ndim))))
    floats = xs[0] if form.kind in ("input", "quantize") else form.before_clamp(constants, xs)
    first, *further = jax.tree.leaves(floats)
    if form.has_integer_weights:
        # The gradient needs to know what is clipped, and the integer sums tell that faster.
        unclamped = dataclasses.replace(
            _with_options(exact_form, activation=None), gives_codes=False
        )
        of_product = {name: arrays[name] for name in ("w", "bias")}
        (sums,) = run_layer(unclamped, of_product, frozen, held, target)
        first = with_gradient_of(*vary_alike([sums, first]))
    first, exact = form.clamp(first), list(results)
    if form.gives_codes:
        if form.in_float or form.kind in ("input", "quantize"):
            of_rows.append(_nan_in(first, tuple(range(1, first.ndim))))
        if form.in_float or not KINDS[form.kind].keeps_params:
            first = fake_quantize(first, params.result)
        exact[0] = QArray(results[0], frozen.result).dequantize()
    tensors = map(_Tensor, results, map(_with_gradient, exact, [first, *further]))
    return [*tensors, stop_gradient(_Checks(checks, of_rows))]


def _with_options(form: Form, **options: Any) -> Form:
    return dataclasses.replace(form, options=tuple((dict(form.options) | options).items()))


def _nan_in(x: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(axes), np.float32(np.nan), np.float32(0))


def _with_gradient(exact: jax.Array, floats: jax.Array) -> jax.Array:
    is_inexact = jnp.issubdtype(exact.dtype, jnp.inexact)
    return with_gradient_of(*vary_alike([exact, floats])) if is_inexact else exact
