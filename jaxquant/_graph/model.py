"""Model, the graph of integer layers that users call, save and inspect."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.layer import Graph, Layer
from jaxquant._graph.passes import varying_layers
from jaxquant._graph.running import Runner, runner_of
from jaxquant._graph.signature import Results, Signature, by_paths, match_inputs
from jaxquant._graph.streaming import at_batch_of, with_state_as_inputs
from jaxquant._graph.text import as_table
from jaxquant._primitives.checks import check, check_qarray
from jaxquant._types.arguments import Rule, as_floats, as_integers, as_numbers, cast, is_integer
from jaxquant._types.pytree import Pytree
from jaxquant._types.qarray import QArray


class Model(Pytree):
    """A graph of layers, from `convert` or `tflite.load`. Its leaves are their arrays.

    Printing it lists its layers.

    Attributes:
        layers: The layers in running order, inputs first. Each has a `name`, `kind`, `shape`,
            `dtype`, `params` and `nbytes`, and the names of its `inputs`.
        outputs: The names of the layers whose tensors a call returns.
    """

    _leaves = ("layers",)
    _static = ("outputs", "_signature")

    layers: tuple[Layer, ...]
    outputs: tuple[str, ...]
    _signature: Signature

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a Model comes from jaxquant.convert or jaxquant.tflite.load")

    @classmethod
    def _of(cls, graph: Graph, outputs: Sequence[Layer], signature: Signature) -> Self:
        layers, names = tuple(graph.layers.values()), tuple(layer.name for layer in outputs)
        return cls._unchecked(layers=layers, outputs=names, _signature=signature)

    @functools.cached_property
    def inputs(self) -> tuple[Layer, ...]:
        """Returns the layers that stand for the arguments of a call."""
        return tuple(layer for layer in self.layers if layer.kind == "input")

    @property
    def nbytes(self) -> int:
        """Returns the size of all weights and parameters in bytes."""
        return sum(layer.nbytes for layer in self.layers)

    def __call__(self, *inputs: Any) -> Any:
        """Runs the model, and returns a QArray, or floats where the graph ends in floats.

        Several results come as a tuple, which can also be indexed by the keys that `fn` gave them.

        Args:
            inputs: One in the structure of `fn`'s argument, or one for each of `self.inputs`. Each
                array is floats, a QArray, or codes of the input's own dtype. Axis 0 is the batch,
                of any size. There may also be several batch axes, or none.
        """
        return self._structured(self._from_first_state(inputs, self.outputs))

    def step(self, x: Any, state: Any = None) -> tuple[Any, dict[str, jax.Array]]:
        """Runs a streaming model on one frame, and returns the result and the next state.

        Args:
            x: The input, or all inputs in one structure, without the state.
            state: What the previous step returned: a dict of arrays, with the batch axes of `x`.
                They are floats where `fn` has floats, and codes where a loaded file has codes.
                None is the initial state, from which a plain call starts too.
        """
        model, first, successors = self._streaming
        given, count = self._inputs_and_state((x,), state), len(self.outputs)
        found = model._run(given, self.outputs + successors)
        is_converted = self._signature.options is not None
        arrays = (
            (y.dequantize() if is_converted else y.values) if isinstance(y, QArray) else y
            for y in found[count:]
        )
        return self._structured(found[:count]), dict(zip(first, arrays, strict=True))

    @property
    def target(self) -> str:
        """Returns the name of the runtime whose integers the model computes."""
        return self.layers[0].target

    @functools.cached_property
    def _streaming(self) -> tuple["Model", dict[str, jax.Array], tuple[str, ...]]:
        """Returns the model with state as inputs, the initial state, and the next state's names."""
        with jax.ensure_compile_time_eval():
            graph, first, successors = with_state_as_inputs(self.layers)
        return self._replace(layers=tuple(graph.layers.values())), first, successors

    @functools.cached_property
    def _has_state_layers(self) -> bool:
        return any(layer.kind == "state" for layer in self.layers)

    def _inputs_and_state(self, arguments: Sequence[Any], state: Any) -> list[Any]:
        """Returns the checked inputs, and then the state, or else the initial state.

        Arguments in the structure of `fn`'s may bring the initial state along.
        """
        model, first, _ = self._streaming
        if first and (whole := by_paths([layer.name for layer in model.inputs], arguments)):
            arguments, own = whole[: len(self.inputs)], whole[len(self.inputs) :]
            given = list(map(_as_input, self.inputs, arguments))
            state = dict(zip(first, own, strict=True)) if state is None else state
        else:
            given = self._checked_inputs(arguments)
        if state is None:
            shapes = given[0].shape, self.inputs[0].shape
            return given + [at_batch_of(values, *shapes) for values in first.values()]
        if not isinstance(state, Mapping) or state.keys() != first.keys():
            came = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"state must be None or have the keys {list(first)}, got {came}")
        return given + list(map(_as_input, model.inputs[len(given) :], map(state.get, first)))

    def _from_first_state(self, inputs: Sequence[Any], names: tuple[str, ...]) -> tuple[Any, ...]:
        if self._has_state_layers:
            return self._streaming[0]._run(self._inputs_and_state(inputs, None), names)
        return self._run(self._checked_inputs(inputs), names)

    def _structured(self, results: tuple[Any, ...]) -> Any:
        if paths := self._signature.paths:
            return Results(results, paths)
        return results[0] if len(results) == 1 else results

    def intermediates(self, *inputs: Any) -> dict[str, Any]:
        """Returns the tensor of each layer that depends on the inputs, by name.

        The tensor of a layer in a loop has all time steps along axis 1.
        """
        names = tuple(varying_layers(self.layers))
        return dict(zip(names, self._from_first_state(inputs, names), strict=True))

    @functools.cached_property
    def _run(self) -> Runner:
        return runner_of(self.layers)

    def _checked_inputs(self, arguments: Sequence[Any]) -> list[Any]:
        keys = self._signature.file_keys
        x = arguments[0] if len(arguments) == 1 else None
        if keys and isinstance(x, Mapping) and x.keys() == {*keys[1]}:
            arguments = [x[key] for key in keys[1]]
        given = match_inputs([layer.name for layer in self.inputs], arguments)
        return list(map(_as_input, self.inputs, given))

    def __repr__(self) -> str:
        rows = [
            (
                layer.name,
                f"{layer.kind}, dynamic" if "dynamic" in dict(layer.options) else layer.kind,
                str(layer.shape),
                repr(layer.params.qtype) if layer.params and layer.holds_codes else layer.dtype,
                f"{layer.nbytes:,}" if _has_arrays(layer) else "",
            )
            for layer in self.layers
        ]
        total = f"{self.nbytes:,}" if all(map(_has_arrays, self.layers)) else ""
        header = ("layer", "kind", "shape", "type", "bytes")
        return as_table([header, *rows, ("total", "", "", "", total)], "<<<<>")


def _has_arrays(layer: Layer) -> bool:
    return all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(layer))


def _as_input(layer: Layer, x: Any) -> Any:
    """Checks an argument for an input layer, and returns it as a QArray or an array."""
    name = f"the input {layer.name!r}"
    if layer.params is None and "float" not in layer.dtype:  # token ids or a mask, not codes
        is_mask = layer.dtype == "bool" or getattr(x, "dtype", None) == np.bool_
        return jnp.asarray(x, layer.dtype) if is_mask else as_integers(name, x, layer.dtype)
    if isinstance(x, QArray):
        check_qarray(name, x)
        return x
    if ("takes_floats", False) in layer.options:  # fn itself takes integers, such as pixels
        return as_integers(name, x, layer.dtype)
    array = as_numbers(name, x)
    if layer.params is not None and is_integer(array):
        if array.dtype != (dtype := layer.params.qtype.dtype):
            came = array.dtype if hasattr(x, "dtype") else "Python integers"
            raise TypeError(
                f"{name} must be floats, or an array of {dtype} codes, got {came}; pass "
                f"np.float32(x) for real numbers, or np.{dtype}(x) for codes"
            )
        return cast(array, dtype)
    floats = as_floats(name, x)
    check(Rule(name, "free of NaN", lambda values: values == values), floats)
    return floats
