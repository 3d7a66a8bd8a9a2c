"""A layer of a Model, and the graph that collects layers."""

import itertools
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._model.kinds import KINDS
from jaxquant._primitives.checks import staged
from jaxquant._types.pytree import Pytree
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape

Options = tuple[tuple[str, Any], ...]


class Layer(Pytree):
    """An input or an operation, and the one tensor that it gives, which has the layer's name."""

    _leaves = ("arrays",)
    _static = ("name", "kind", "inputs", "options", "shape", "dtype")

    arrays: dict[str, Any]
    name: str
    kind: str
    inputs: tuple[str, ...]
    options: Options
    shape: Shape
    dtype: str

    @property
    def params(self) -> QParams | None:
        """Those of its codes. A float input has those with which the model quantizes it."""
        return self.arrays.get("to")

    @property
    def nbytes(self) -> int:
        """Of its weights and parameters."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.arrays))

    def __repr__(self) -> str:
        params = "" if self.params is None else f", {self.params}"
        return f"Layer({self.name!r}, {self.kind}, {self.dtype}{list(self.shape)}{params})"


def with_meaning(tensor: jax.Array, params: QParams | None) -> Any:
    """A QArray if `tensor` holds codes."""
    if params is None or jnp.issubdtype(tensor.dtype, jnp.floating):
        return tensor
    return QArray(tensor, params)


@staged("kind", "options")
def compute(
    arrays: dict[str, Any], inputs: Sequence[tuple[Any, Any]], *, kind: str, options: Options
) -> jax.Array:
    """From each input's tensor and parameters, to the layer's tensor."""
    result = KINDS[kind](*itertools.starmap(with_meaning, inputs), **arrays, **dict(options))
    return result.values if isinstance(result, QArray) else result


def unused_name(name: str, taken: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
    return next(candidate for candidate in candidates if candidate not in taken)


class Graph:
    """Layers by name, each after its inputs."""

    def __init__(self) -> None:
        self.layers: dict[str, Layer] = {}

    def add_input(self, name: str, shape: Shape, dtype: Any, params: QParams | None) -> Layer:
        arrays = {} if params is None else {"to": params}
        return self._append(name, "input", (), arrays, (), jax.ShapeDtypeStruct(shape, dtype))

    def add(
        self, name: str, kind: str, inputs: Sequence[Layer], arrays: dict[str, Any], **options: Any
    ) -> Layer:
        """Raises what the operator raises if the layer does not fit its inputs."""
        arrays = {key: value for key, value in arrays.items() if value is not None}
        listed = tuple(sorted(options.items()))
        described = [(jax.ShapeDtypeStruct(x.shape, x.dtype), x.params) for x in inputs]
        result = compute.eval_shape(arrays, described, kind=kind, options=listed)
        return self._append(name, kind, tuple(x.name for x in inputs), arrays, listed, result)

    def _append(
        self, name: str, kind: str, inputs: Any, arrays: Any, options: Options, result: Any
    ) -> Layer:
        layer = Layer._unchecked(
            arrays=arrays,
            name=unused_name(name, self.layers),
            kind=kind,
            inputs=inputs,
            options=options,
            shape=tuple(result.shape),
            dtype=np.dtype(result.dtype).name,
        )
        self.layers[layer.name] = layer
        return layer
