"""Collects the tensors and operators of a new file."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant._graph.names import unused_name
from jaxquant._graph.target import TARGETS
from jaxquant._types.qarray import QArray
from jaxquant._types.qparams import QParams, Shape
from jaxquant.tflite._flatbuffer import Operator, Subgraph, Tensor
from jaxquant.tflite._schema import OPERATORS
from jaxquant.tflite._support import check_operator


def quantization_of(scale: Any, zero_point: Any, axis: int = 0) -> tuple[bytes, bytes, int]:
    """Returns the bytes of the scales and of the zero points, and their axis, for a Tensor."""
    scales = np.ravel(np.asarray(scale, np.float32))
    zero_points = np.rint(np.ravel(np.asarray(zero_point)))
    return (
        scales.tobytes(),
        np.broadcast_to(zero_points, scales.shape).astype(np.int64).tobytes(),
        axis * (scales.size > 1),
    )


class Builder:
    """Builds one graph of a file. It refers to each tensor by its index in `tensors`.

    Args:
        target: The name of the runtime that must be able to run each operator.
        names: The names of all layers, which helper tensors must not take.
        resizable: The names of the layers whose first axis may be resized.
    """

    def __init__(self, target: str, names: Container[str], resizable: Iterable[str]) -> None:
        self.target, self._names, self._resizable = TARGETS[target], names, set(resizable)
        self.tensors: list[Tensor] = []
        self.operators: list[Operator] = []
        self.indices: dict[str, int] = {}  # each layer's tensor, by the layer's name
        self.steps: dict[str, list[int]] = {}  # the same in each time step, for a loop's body
        self.is_resizable = True
        self._known: dict[Any, int] = {}

    def index(self, layer: Layer) -> int:
        """Returns the index of the layer's tensor, which is added on first use."""
        if layer.name not in self.indices:
            data = (
                np.asarray(layer.arrays["values"]).tobytes() if layer.kind == "constant" else None
            )
            dtype = dict(layer.options).get("stored_as", layer.dtype)
            self.indices[layer.name] = self.tensor_like(
                layer, name=layer.name, dtype=dtype, data=data
            )
        return self.indices[layer.name]

    def tensor_like(self, layer: Layer, **changes: Any) -> int:
        """Adds a tensor like the layer's, except for the `shape`, `dtype` or `params` given."""
        params = layer.params if layer.holds_codes else None
        fields: dict[str, Any] = {"shape": layer.shape, "dtype": layer.dtype, "params": params}
        return self.tensor(is_resizable=layer.name in self._resizable, **fields | changes)

    def tensor(
        self, shape: Shape, dtype: Any, params: Any = None, name: str = "", **fields: Any
    ) -> int:
        name = name or unused_name(f"tensor_{len(self.tensors)}", self._names)
        quantization = params and quantization_of(params.scale, params.zero_point, params.axis or 0)
        dtype = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        self.tensors.append(Tensor(name, tuple(map(int, shape)), dtype, quantization, **fields))
        return len(self.tensors) - 1

    def constant(self, values: Any, params: QParams | None = None) -> int:
        """Adds a constant unless an equal one exists. Python integers become int32."""
        array = np.asarray(values, getattr(values, "dtype", np.int32))
        return self._deduplicated(
            self.tensor(array.shape, array.dtype, params, data=array.tobytes())
        )

    def _deduplicated(self, index: int) -> int:
        """Returns the index of the constant just added, or drops it for an equal earlier one."""
        known = self._known.setdefault(tuple(vars(self.tensors[index]).values())[1:], index)
        if known != index:
            del self.tensors[index:]
        return known

    def weights(
        self, w: QArray, order: tuple[int, ...], operator: str, dtype: str, needs_int4: bool = False
    ) -> int:
        """Adds quantized weights with their axes in that order, for an operator that gives `dtype`.

        Codes of up to 4 bits lie two in a byte if the target takes that, and always in blocks.
        """
        w = jax.tree.map(lambda leaf: np.transpose(np.asarray(leaf), order), w)
        values = np.asarray(w.values)
        scale, zero_point = np.broadcast_arrays(w.scale, w.zero_point)
        halves = np.pad(values.ravel(), (0, values.size % 2)).view(np.uint8) & 15
        pairs = (halves[::2] | halves[1::2] << 4).tobytes()
        if 1 < scale.shape[-1] < values.shape[-1]:
            blocks = self.constant(scale.astype(np.float16)), values.shape[-1] // scale.shape[-1]
            return self._deduplicated(self.tensor(values.shape, "int4", data=pairs, blocks=blocks))
        axis = int(np.argmax(scale.shape))
        params = QParams(1)._replace(scale=scale, zero_point=zero_point, axis=axis)
        fits = w.qtype.bits <= 4 and w.qtype.signed and not zero_point.any()
        if fits and (needs_int4 or self.target.takes_int4(operator, dtype, w)):
            return self._deduplicated(self.tensor(values.shape, "int4", params, data=pairs))
        return self.constant(values, params)

    def dequantized(self, index: int) -> int:
        """Returns a tensor with the floats of a constant, which runtimes compute only once."""
        if (key := ("dequantized", index)) not in self._known:
            output = self.tensor(self.tensors[index].shape, np.float32)
            self._known[key] = self.operator("DEQUANTIZE", inputs=[index], output=output)
        return self._known[key]

    def operator(
        self,
        name: str,
        table: str | None = None,
        *,
        inputs: Sequence[int],
        output: Any = (),
        intermediates: Sequence[int] | None = None,
        **options: Any,
    ) -> Any:
        """Adds an operator, and returns `output`, which is an index or a list of them.

        `table` names the schema's table for its options, such as "Conv2D".
        """
        outputs = [output] if isinstance(output, int) else list(output)
        check_operator(self.target, name, [self.tensors[i] for i in (*inputs, *outputs) if i >= 0])
        self.operators.append(Operator(name, list(inputs), outputs, intermediates, table, options))
        return output

    def write(self, layer: Layer, *inputs: Any, operator: Any = None, **options: Any) -> None:
        """Adds the operator that gives this layer's tensor. Inputs are layers or indices."""
        indices = [self.index(x) if isinstance(x, Layer) else x for x in inputs]
        self.operator(
            *operator or OPERATORS[layer.kind], inputs=indices, output=self.index(layer), **options
        )

    def requantized(self, x: Layer, params: QParams) -> Layer:
        """Returns a layer whose tensor is `x` with these parameters, by a QUANTIZE if needed.

        That layer is valid only while the current layer is being written.
        """
        other = x._replace(
            arrays={"to": params}, dtype=params.qtype.dtype.name, kind="requantize", options=()
        )
        if other.dtype == x.dtype and other.has_params_of(x):
            return x
        key = self.index(x), other.dtype, quantization_of(params.scale, params.zero_point)
        if key not in self._known:
            self._known[key] = self.operator(
                "QUANTIZE", inputs=[key[0]], output=self.tensor_like(other)
            )
        return self.layer_for(self._known[key], other)

    def with_params_of(self, x: Layer, layer: Layer) -> Layer:
        """Returns `x` requantized to the parameters of `layer`, if that holds codes."""
        return self.requantized(x, layer.arrays["to"]) if layer.holds_codes else x

    def layer_for(self, index: int, like: Layer) -> Layer:
        """Returns a copy of the layer `like` whose tensor is the one with this index."""
        tensor = self.tensors[index]
        name = unused_name(tensor.name, self.indices)
        self.indices[name] = index
        if tensor.is_resizable:
            self._resizable.add(name)
        return like._replace(name=name, shape=tensor.shape, dtype=tensor.dtype)

    def shape_at_batch_of(self, x: Layer, shape: Shape, must_vary: bool = False) -> int:
        """Adds a tensor that holds `shape`, whose first size follows the batch size of `x`.

        It is a constant if that size cannot change or the target cannot compute shapes, unless
        `must_vary` is set.
        """
        if not must_vary and (x.name not in self._resizable or not self.target.computes_shapes):
            self.is_resizable &= x.name not in self._resizable
            return self.constant(shape)

        def sizes(count: int) -> int:
            return self.tensor((count,), np.int32)

        own = self.operator(
            "SHAPE", "Shape", inputs=[self.index(x)], output=sizes(len(x.shape)), outType=2
        )
        bounds = [self.constant([n]) for n in (0, 1, 1)]
        batch = self.operator(
            "STRIDED_SLICE", "StridedSlice", inputs=[own, *bounds], output=sizes(1)
        )
        if len(shape) == 1:
            return batch
        inputs = [batch, self.constant(shape[1:])]
        return self.operator(
            "CONCATENATION", "Concatenation", inputs=inputs, output=sizes(len(shape))
        )

    def subgraph(self, inputs: Sequence[Layer] = (), outputs: Sequence[Layer] = ()) -> Subgraph:
        ends = list(map(self.index, inputs)), list(map(self.index, outputs))
        for tensor in self.tensors:
            tensor.is_resizable &= self.is_resizable
        return Subgraph(self.tensors, self.operators, *ends)
