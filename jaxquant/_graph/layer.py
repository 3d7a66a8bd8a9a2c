"""A layer of a Model, and the graph that collects layers."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.kinds import KINDS
from jaxquant._graph.loops import Loop, run_loop, with_loops
from jaxquant._graph.names import unused_name
from jaxquant._graph.target import DEFAULT_TARGET, TARGETS, as_target
from jaxquant._primitives.checks import staged
from jaxquant._rewriting.across_layers import with_attention_kernel
from jaxquant._types.pytree import Pytree
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape

LayerOptions = tuple[tuple[str, Any], ...]


class Layer(Pytree):
    """An input or an operator, and the tensor that it gives, which has the layer's name.

    A tensor holds codes if it has integers and parameters, and otherwise floats or plain integers.
    If an operator has several results, each but the first is a layer of the kind "result".
    """

    _leaves = ("arrays",)
    _static = ("name", "kind", "inputs", "options", "shape", "dtype", "target")

    arrays: dict[str, Any]
    name: str
    kind: str
    inputs: tuple[str, ...]
    options: LayerOptions
    shape: Shape
    dtype: str
    target: str

    @property
    def params(self) -> QParams | None:
        """Returns the parameters of its codes, or those with which a float input is quantized."""
        return self.arrays.get("to")

    @property
    def nbytes(self) -> int:
        """Returns the size of its weights and parameters in bytes."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.arrays))

    @property
    def holds_codes(self) -> bool:
        return self.params is not None and "int" in self.dtype

    def runs_in_float(self, inputs: Iterable["Layer"]) -> bool:
        """Returns whether it computes in float, and does not just move floats."""
        record, has_codes = KINDS[self.kind], any(x.holds_codes for x in (self, *inputs))
        has_float_form = record.has_float_form and not record.keeps_params and not has_codes
        return has_float_form or self.kind in ("float", "result", "plain")

    def has_params_of(self, other: "Layer") -> bool:
        """Returns whether equal codes of the two layers stand for equal real numbers."""
        a, b = (QArray(np.zeros((), x.dtype), x.arrays["to"]) for x in (self, other))
        return all(map(np.array_equal, jax.tree.leaves(a), jax.tree.leaves(b)))

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        for field, known in ("kind", KINDS), ("target", TARGETS):
            if fields[field] not in known:
                raise ValueError(f"a layer of the {field} {fields[field]!r} needs a newer jaxquant")
        return super()._from_fields(**fields)

    def __repr__(self) -> str:
        params = "" if self.params is None else f", {self.params}"
        return f"Layer({self.name!r}, {self.kind}, {self.dtype}{list(self.shape)}{params})"


def with_params(tensor: jax.Array, params: QParams | None) -> Any:
    """Returns `tensor` as a QArray if it holds codes, and otherwise unchanged."""
    if params is None or jnp.issubdtype(tensor.dtype, jnp.floating):
        return tensor
    return QArray(tensor, params)


@staged("kind", "options", "target")
def compute(
    arrays: dict[str, Any],
    inputs: Sequence[tuple[Any, Any]],
    *,
    kind: str,
    options: LayerOptions,
    target: str,
) -> tuple[jax.Array, ...]:
    """Returns the results of one layer. Each input is a pair of a tensor and its parameters."""
    operands = itertools.starmap(with_params, inputs)
    results = TARGETS[target].compute(kind, *operands, **arrays, **dict(options))
    listed = results if isinstance(results, tuple) else (results,)
    return tuple(y.values if isinstance(y, QArray) else y for y in listed)


def advance(
    layers: Sequence[Layer], by_name: Mapping[str, Layer], results: dict[str, tuple[jax.Array, ...]]
) -> dict[str, tuple[jax.Array, ...]]:
    """Runs these layers on their inputs in `results`, adds their own results, and returns it."""
    for layer in with_loops(layers):
        if isinstance(layer, Loop):
            start_loop(layer, by_name, results)
            results |= run_loop(layer, results, functools.partial(advance, layer.inner, by_name))
        else:
            advance_outside_loops([layer], by_name, results)
    return results


def advance_outside_loops(
    layers: Sequence[Layer], by_name: Mapping[str, Layer], results: dict[str, Any]
) -> None:
    """Runs layers among which there is no loop, and adds their results to `results`."""
    for layer in layers:
        if layer.kind == "result":
            results[layer.name] = (results[layer.inputs[0]][dict(layer.options)["index"]],)
        elif layer.kind != "input":
            results[layer.name] = _results_of(layer, by_name, results)


def start_loop(loop: Loop, by_name: Mapping[str, Layer], results: dict[str, Any]) -> None:
    """Adds the initial value of each of the loop's carries to `results`."""
    results.update((head.name, _results_of(head, by_name, results)) for head in loop.heads("carry"))


def _results_of(layer: Layer, by_name: Mapping[str, Layer], results: dict[str, Any]) -> Any:
    inputs = [(results[name][0], by_name[name].params) for name in layer.inputs]
    return compute(
        layer.arrays, inputs, kind=layer.kind, options=layer.options, target=layer.target
    )


def evaluate(layers: Sequence[Layer], xs: Sequence[jax.Array]) -> dict[str, jax.Array]:
    """Runs the layers on the input tensors `xs`, and returns every layer's tensor by name."""
    inputs = [layer.name for layer in layers if layer.kind == "input"]
    given: dict[str, Any] = {name: (x,) for name, x in zip(inputs, xs, strict=True)}
    results = advance(layers, {layer.name: layer for layer in layers}, given)
    return {name: tensors[0] for name, tensors in results.items()}


def on_kernels(layers: Sequence[Layer], run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `run`, which computes these layers, so that float attention uses its native kernel."""
    softmaxes = (layer for layer in layers if layer.kind == "softmax" and not layer.holds_codes)
    return functools.partial(with_attention_kernel, run) if any(softmaxes) else run


class Graph:
    """A graph under construction. It holds layers by name, each after its inputs."""

    def __init__(self, target: str = DEFAULT_TARGET) -> None:
        self.target = as_target(target)
        self.layers: dict[str, Layer] = {}
        self._results: dict[str, Sequence[Any]] = {}

    def add_input(
        self, name: str, shape: Shape, dtype: Any, params: QParams | None, **options: Any
    ) -> Layer:
        arrays = {} if params is None else {"to": params}
        return self._append(
            name, "input", (), arrays, tuple(options.items()), jax.ShapeDtypeStruct(shape, dtype)
        )

    def add(
        self,
        name: str,
        kind: str,
        inputs: Sequence[Layer],
        arrays: dict[str, Any],
        /,
        **options: Any,
    ) -> Layer:
        """Adds a layer. If it does not fit its inputs, this raises what the operator raises."""
        arrays = {key: value for key, value in arrays.items() if value is not None}
        listed = tuple(sorted(options.items()))
        described = [(jax.ShapeDtypeStruct(x.shape, x.dtype), x.params) for x in inputs]
        if kind == "collect":  # It reads its input at all time steps, which lie along axis 1.
            (batch, *rest), length = inputs[0].shape, dict(inputs[1].options)["length"]
            described[0] = (
                jax.ShapeDtypeStruct((batch, length, *rest), inputs[0].dtype),
                inputs[0].params,
            )
        results = compute.eval_shape(
            arrays, described, kind=kind, options=listed, target=self.target.name
        )
        layer = self._append(name, kind, tuple(x.name for x in inputs), arrays, listed, results[0])
        self._results[layer.name] = results
        return layer

    def add_result(self, name: str, source: Layer, index: int, params: QParams | None) -> Layer:
        """Adds a layer for result number `index` of `source`, with `params` if it holds codes."""
        arrays, result = {} if params is None else {"to": params}, self._results[source.name][index]
        return self._append(name, "result", (source.name,), arrays, (("index", index),), result)

    def _append(
        self, name: str, kind: str, inputs: Any, arrays: Any, options: LayerOptions, result: Any
    ) -> Layer:
        layer = Layer._unchecked(
            arrays=arrays,
            name=unused_name(name, self.layers),
            kind=kind,
            inputs=inputs,
            options=options,
            shape=tuple(result.shape),
            dtype=np.dtype(result.dtype).name,
            target=self.target.name,
        )
        self.layers[layer.name] = layer
        return layer
