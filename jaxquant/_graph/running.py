"""Runs the layers of a Model on inputs with any batch axes, and compiles that for fixed weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.batches import in_chunks
from jaxquant._graph.layer import Layer, evaluate, on_kernels, with_params
from jaxquant._graph.passes import is_resizable
from jaxquant._graph.plan.native_layers import NativeLayers
from jaxquant._graph.plan.splitting import can_plan, evaluate_by_plans
from jaxquant._primitives.dequantize import dequantize
from jaxquant._primitives.quantize import quantize
from jaxquant._primitives.requantize import requantize
from jaxquant._runtime import backend as backends
from jaxquant._types.arguments import is_concrete, is_integer
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import Shape

Runner = Callable[[list[Any], tuple[str, ...]], tuple[Any, ...]]

# Passing a small array takes about as long as using it. So the smallest arrays become constants of
# the program, up to a total of this many bytes or this share of the model, whichever is more.
_MAX_COMPILED_BYTES, _MAX_COMPILED_SHARE = 2**18, 1 / 32


def runner_of(layers: tuple[Layer, ...]) -> Runner:
    """Returns a function that takes the inputs and names of layers, and returns their tensors."""
    if all(map(_is_on_one_device, jax.tree.leaves(layers))):
        return _FixedWeights(layers)
    return functools.partial(_run_with_arguments, layers)


def _is_on_one_device(leaf: Any) -> bool:
    return is_concrete(leaf) and (not isinstance(leaf, jax.Array) or len(leaf.devices()) == 1)


class _FixedWeights:
    """Runs concrete layers, without a copy of their weights in the program of each batch size.

    Plans share the weights of their layers. The large arrays of all other layers are arguments.
    """

    def __init__(self, layers: tuple[Layer, ...]) -> None:
        self._native = native = NativeLayers(layers)
        leaves, structure = jax.tree.flatten(layers)
        owners = [layer for layer in layers for _ in jax.tree.leaves(layer)]
        sizes = [getattr(leaf, "nbytes", 0) for leaf in leaves]
        order = np.argsort(sizes, kind="stable")
        budget = max(_MAX_COMPILED_BYTES, _MAX_COMPILED_SHARE * sum(sizes))
        large = order[np.cumsum(np.take(sizes, order)) > budget].tolist()
        self._large = {index: (owners[index], leaves[index]) for index in large}
        self._arguments: dict[tuple[Any, bool], dict[int, jax.Array]] = {}

        def model(arguments: dict[int, jax.Array], inputs: list[Any], names: Any) -> Any:
            given = [arguments.get(index, leaf) for index, leaf in enumerate(leaves)]
            return _run(jax.tree.unflatten(structure, given), inputs, names, native)

        self._compiled = jax.jit(model, static_argnums=2)

    def __call__(self, inputs: list[Any], names: tuple[str, ...]) -> tuple[Any, ...]:
        return self._compiled(self._arguments_for(inputs) if self._large else {}, inputs, names)

    def _arguments_for(self, inputs: list[Any]) -> dict[int, jax.Array]:
        """Returns the large arrays that no plan takes, on the devices of the inputs.

        Inside a transformation there are none, and JAX treats those arrays as it treats any others
        that a function closes over.
        """
        arrays = jax.tree.leaves(inputs)
        if not all(isinstance(x, jax.Array) and is_concrete(x) for x in arrays):
            return {}
        sharding = max(arrays, key=lambda x: x.committed).sharding
        device, *others = sharding.device_set
        if others and not isinstance(sharding, jax.NamedSharding):
            return {}
        placement = jax.NamedSharding(sharding.mesh, jax.P()) if others else device
        has_plans = not others and device.platform == "cpu" and backends.requested() != backends.JNP
        if (placement, has_plans) not in self._arguments:
            with jax.ensure_compile_time_eval():
                self._arguments[placement, has_plans] = {
                    index: jax.device_put(leaf, placement) if others else _on_device(leaf, device)
                    for index, (owner, leaf) in self._large.items()
                    if not (has_plans and self._native.form_of(owner))
                }
        return self._arguments[placement, has_plans]


def _on_device(array: Any, device: Any) -> jax.Array:
    """Returns the array on that device but uncommitted, so that it ties no program to it."""
    if isinstance(array, jax.Array) and array.devices() == {device} and not array.committed:
        return array
    with jax.default_device(device), jax.set_mesh(None):
        return jnp.asarray(jax.device_get(array))


def as_tensor(layer: Layer, x: Any) -> jax.Array:
    """Converts a checked input to what its layer holds: codes, floats or plain integers."""
    if layer.params is None or "float" in layer.dtype:
        x = x if isinstance(x, QArray) else with_params(x, layer.params)
        return (dequantize(x) if isinstance(x, QArray) else x).astype(layer.dtype)
    if isinstance(x, QArray):
        return requantize(x, layer.params).values
    return x if is_integer(x) else quantize(x, layer.params).values


def _run(
    layers: Sequence[Layer],
    inputs: list[Any],
    names: tuple[str, ...],
    native: NativeLayers | None = None,
) -> tuple[Any, ...]:
    """Returns the tensors of the named layers, computed by native plans where that is possible."""
    resizable = is_resizable(layers)

    def one_by_one(xs: list[jax.Array]) -> list[jax.Array]:
        tensors = evaluate(layers, xs)
        return [tensors[name] for name in names]

    def run(xs: list[jax.Array]) -> list[jax.Array]:
        if native and can_plan(xs):
            return evaluate_by_plans(layers, native, names, xs)
        whole = on_kernels(layers, one_by_one)
        return in_chunks(whole, layers, xs) if resizable else whole(xs)

    sources = [layer for layer in layers if layer.kind == "input"]
    shapes, xs = [layer.shape for layer in sources], list(map(as_tensor, sources, inputs))
    params = {layer.name: layer.params for layer in layers}
    tensors = _over_batches(run, shapes, resizable, xs)
    return tuple(with_params(t, params[name]) for t, name in zip(tensors, names, strict=True))


_run_with_arguments = jax.jit(_run, static_argnums=2)


def _over_batches(
    run: Callable[[list[jax.Array]], list[jax.Array]],
    shapes: list[Shape],
    resizable: bool,
    xs: list[jax.Array],
) -> list[jax.Array]:
    """Maps `run`, which takes inputs of these shapes, over any batch axes that they lack."""
    again = functools.partial(_over_batches, run, shapes, resizable)
    if [x.shape for x in xs] == shapes and not resizable:
        return run(xs)
    takes_any_batch = resizable or {shape[:1] for shape in shapes} == {(1,)}
    batch = xs[0].shape[: max(xs[0].ndim - len(shapes[0]) + 1, 0)]
    if not takes_any_batch or [x.shape for x in xs] != [batch + shape[1:] for shape in shapes]:
        fits = [str(("batch", *s[1:]) if takes_any_batch else s).replace("'", "") for s in shapes]
        raise ValueError(
            f"the input of this model must have shape {' and '.join(fits)}, "
            f"got {' and '.join(str(x.shape) for x in xs)}{_hint_on_length(shapes, xs)}"
        )
    if not batch:
        return [y[0] if y.shape[:1] == (1,) else y for y in again([x[None] for x in xs])]
    if resizable and len(batch) == 1 and batch != (0,):
        return run(xs)
    return jax.vmap(again)(xs)


def _hint_on_length(shapes: Sequence[Shape], xs: Sequence[jax.Array]) -> str:
    """Returns advice for the error message if an input seems a sequence of another length."""
    for shape, x in zip(shapes, xs, strict=True):
        has_other_length = 1 < x.ndim == len(shape) <= 3 and x.shape[1] != shape[1]
        is_sequence = x.ndim > 2 or not jnp.issubdtype(x.dtype, jnp.floating)
        if has_other_length and is_sequence and x.shape[2:] == shape[2:]:
            return (
                f". It was made for a length of {shape[1]} on axis 1: pad to that, convert it for "
                "another, or see jaxquant.dynamic, which takes any length"
            )
    return ""
