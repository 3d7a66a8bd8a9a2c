"""Collects the tensors and operators of a new file."""

from collections.abc import Container, Sequence
from typing import Any

import flatbuffers
import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant._graph.names import unused_name
from jaxquant._types.qparams import QParams, Shape
from jaxquant.tflite._schema import IDENTIFIER, schema

_ALIGNMENT = 16

# The least version of each operator that takes int8, where that is not 1. A runtime checks it.
_VERSIONS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "BATCH_MATMUL", "MEAN", "SUM", "REDUCE_MAX"), 2),
    **dict.fromkeys(("GELU", "LOGISTIC", "RELU", "RELU6", "SOFTMAX", "TANH", "GATHER"), 2),
    **dict.fromkeys(("CONCATENATION", "PAD", "PADV2", "STRIDED_SLICE", "TRANSPOSE"), 2),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "DEQUANTIZE"), 2),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), 3),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), 3),
    "FULLY_CONNECTED": 5,
}


def _table(kind: str, **fields: Any) -> Any:
    made = getattr(schema(), f"{kind}T")()
    vars(made).update(fields)
    return made


class _AlignedBuffer:
    """Stands in for the schema's Buffer, which does not align its data as the kernels need."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def Pack(self, builder: Any) -> int:
        builder.Prep(_ALIGNMENT, len(self._data))
        vector = builder.CreateByteVector(self._data)
        schema().BufferStart(builder)
        schema().BufferAddData(builder, vector)
        return schema().BufferEnd(builder)


class Builder:
    """Tensors are indices.

    Args:
        layers: All of them, so that helper tensors take other names.
        resizable: The names of those whose first axis may be resized.
    """

    def __init__(self, layers: Sequence[Layer], resizable: Container[str]) -> None:
        self._names, self._resizable = {layer.name for layer in layers}, resizable
        self._indices: dict[str, int] = {}
        self._codes: dict[str, int] = {}
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._buffers = [_table("Buffer")]

    def index(self, layer: Layer) -> int:
        """The index of the layer's tensor, which is added on first use."""
        if layer.name not in self._indices:
            if layer.kind == "constant":
                index = self.constant(layer.arrays["values"], layer.params)
            else:
                index = self.like(layer)
            self._tensors[index].name, self._indices[layer.name] = layer.name, index
        return self._indices[layer.name]

    def like(self, layer: Layer, **changes: Any) -> int:
        """A new tensor like the layer's, but for the `shape`, `dtype` or `params` given."""
        params = layer.params if layer.holds_codes else None
        fields: dict[str, Any] = {"shape": layer.shape, "dtype": layer.dtype, "params": params}
        fields |= changes
        if layer.name in self._resizable:
            fields["shapeSignature"] = (-1, *fields["shape"][1:])
        return self.tensor(**fields)

    def tensor(self, shape: Shape, dtype: Any, params: Any = None, **fields: Any) -> int:
        if params is not None:
            scale = np.ravel(np.asarray(params.scale, np.float32))
            zero_point = np.rint(np.asarray(params.zero_point)).astype(np.int64).ravel()
            fields["quantization"] = _table(
                "QuantizationParameters",
                scale=scale,
                zeroPoint=np.broadcast_to(zero_point, scale.shape),
                quantizedDimension=(params.axis or 0) * (scale.size > 1),
            )
        kind = getattr(schema().TensorType, np.dtype(dtype).name.upper())
        name = unused_name(f"tensor_{len(self._tensors)}", self._names)
        self._tensors.append(_table("Tensor", shape=shape, type=kind, name=name, **fields))
        return len(self._tensors) - 1

    def constant(self, values: Any, params: QParams | None = None) -> int:
        """Python integers become int32."""
        array = np.asarray(values, getattr(values, "dtype", np.int32))
        self._buffers.append(_AlignedBuffer(array.tobytes()))
        return self.tensor(array.shape, array.dtype, params, buffer=len(self._buffers) - 1)

    def operator(
        self,
        name: str,
        table: str | None = None,
        *,
        inputs: Sequence[int],
        output: int,
        intermediates: Sequence[int] | None = None,
        **options: Any,
    ) -> int:
        """Returns `output`. `table` names the kind of its options."""
        made = _table(
            "Operator",
            opcodeIndex=self._codes.setdefault(name, len(self._codes)),
            inputs=inputs,
            outputs=[output],
            intermediates=intermediates,
        )
        if table is not None:
            made.builtinOptionsType = getattr(schema().BuiltinOptions, f"{table}Options")
            made.builtinOptions = _table(f"{table}Options", **options)
        self._operators.append(made)
        return output

    def finish(self, inputs: Sequence[Layer], outputs: Sequence[Layer]) -> bytes:
        def code(name: str) -> Any:
            number = getattr(schema().BuiltinOperator, name)
            return _table(
                "OperatorCode",
                builtinCode=number,
                deprecatedBuiltinCode=min(number, 127),
                version=_VERSIONS.get(name, 1),
            )

        graph = _table(
            "SubGraph",
            name="main",
            inputs=list(map(self.index, inputs)),
            outputs=list(map(self.index, outputs)),
            tensors=self._tensors,
            operators=self._operators,
        )
        model = _table(
            "Model",
            version=3,
            description="jaxquant",
            operatorCodes=list(map(code, self._codes)),
            subgraphs=[graph],
            buffers=self._buffers,
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), IDENTIFIER)
        return bytes(builder.Output())
