"""Packs the tensors and operators of a new file, and stores equal data only once."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np

from jaxquant._graph.signature import FileExtras
from jaxquant._types.qparams import Shape
from jaxquant.tflite._archive import with_archive
from jaxquant.tflite._other_graphs import add_other_graphs
from jaxquant.tflite._schema import IDENTIFIER, MAX_BYTES, schema
from jaxquant.tflite._versions import version_of

_ALIGNMENT = 16


@dataclasses.dataclass
class Tensor:
    name: str
    shape: Shape
    dtype: str
    quantization: tuple[bytes, bytes, int] | None = None  # scales, zero points, and their axis
    data: bytes | None = None
    is_resizable: bool = False
    is_variable: bool = False
    blocks: tuple[int, int] | None = None  # the index of the tensor of its scales, and their span

    @property
    def has_many_scales(self) -> bool:
        return self.quantization is not None and len(self.quantization[0]) > 4

    @property
    def scale(self) -> float:
        return float(np.frombuffer(self.quantization[0], np.float32)[0]) if self.quantization else 0


class Operator(NamedTuple):
    name: str
    inputs: Sequence[int]
    outputs: Sequence[int]
    intermediates: Sequence[int] | None
    table: str | None  # the name of the schema's table for its options
    options: dict[str, Any]


class Subgraph(NamedTuple):
    tensors: list[Tensor]
    operators: list[Operator]
    inputs: Sequence[int] = ()
    outputs: Sequence[int] = ()


def _table(kind: str, **fields: Any) -> Any:
    made = getattr(schema(), f"{kind}T")()
    vars(made).update(fields)
    return made


class _Packed(NamedTuple):
    """Stands in for one of the schema's objects, once that is in the buffer."""

    offset: int

    def Pack(self, builder: Any) -> int:
        return self.offset


class _Packer:
    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()
        self.buffers, self.codes = [_table("Buffer")], dict[tuple[str, int], int]()
        self._known: dict[Hashable, int] = {}

    def _once(self, key: Hashable, make: Callable[[], int]) -> int:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _object(self, kind: str, **fields: Any) -> int:
        getattr(schema(), f"{kind}Start")(self.builder)
        for name, value in fields.items():
            if value is not None:
                getattr(schema(), f"{kind}Add{name}")(self.builder, value)
        return getattr(schema(), f"{kind}End")(self.builder)

    def _sizes(self, shape: Shape) -> int:
        return self._once(
            ("sizes", *shape), lambda: self.builder.CreateNumpyVector(np.array(shape, np.int32))
        )

    def buffer(self, data: bytes) -> int:
        return self._once(data, lambda: self._new_buffer(data))

    def _new_buffer(self, data: bytes) -> int:
        # The kernels need this alignment, which the schema's code omits.
        self.builder.Prep(_ALIGNMENT, len(data))
        self.buffers.append(
            _Packed(self._object("Buffer", Data=self.builder.CreateByteVector(data)))
        )
        return len(self.buffers) - 1

    def _quantization(self, scale: bytes, zero_point: bytes, axis: int) -> int:
        def vector(data: bytes, dtype: Any) -> int:
            numbers = np.frombuffer(data, dtype)
            return self._once((data, dtype), lambda: self.builder.CreateNumpyVector(numbers))

        vectors = {"Scale": vector(scale, np.float32), "ZeroPoint": vector(zero_point, np.int64)}
        return self._object("QuantizationParameters", **vectors, QuantizedDimension=axis)

    def _blocks(self, scales: int, size: int) -> int:
        details = self._object(
            "BlockwiseQuantization", Scales=scales, ZeroPoints=-1, BlockSize=size
        )
        kind = schema().QuantizationDetails.BlockwiseQuantization
        return self._object("QuantizationParameters", DetailsType=kind, Details=details)

    def _tensor(self, tensor: Tensor) -> int:
        parameters, data = tensor.quantization, tensor.data
        quantization = parameters and self._once(
            parameters, lambda: self._quantization(*parameters)
        )
        return self._object(
            "Tensor",
            Shape=self._sizes(tensor.shape),
            Buffer=self.buffer(data) if data else None,
            Name=self.builder.CreateSharedString(tensor.name.encode(errors="replace")),
            Quantization=self._blocks(*tensor.blocks) if tensor.blocks else quantization,
            ShapeSignature=self._sizes((-1, *tensor.shape[1:])) if tensor.is_resizable else None,
            Type=getattr(schema().TensorType, tensor.dtype.upper()),
            IsVariable=tensor.is_variable,
        )

    def _operator(self, operator: Operator, tensors: list[Tensor]) -> Any:
        name, inputs, outputs, intermediates, table, options = operator
        operands = [tensors[index] for index in inputs if index >= 0]
        version = version_of(name, operands, tensors[outputs[0]], options) if outputs else 1
        index = self.codes.setdefault((name, version), len(self.codes))
        made = _table(
            "Operator",
            opcodeIndex=index,
            inputs=inputs,
            outputs=outputs,
            intermediates=intermediates,
        )
        if table is not None:
            made.builtinOptionsType = getattr(schema().BuiltinOptions, f"{table}Options")
            key, given = (table, *options.items()), _table(f"{table}Options", **options)
            made.builtinOptions = _Packed(self._once(key, lambda: given.Pack(self.builder)))
        return made

    def subgraph(self, graph: Subgraph, name: str) -> Any:
        # The steps of a loop repeat the records of their tensors.
        offsets = (
            self._once(tuple(vars(t).values()), functools.partial(self._tensor, t))
            for t in graph.tensors
        )
        return _table(
            "SubGraph",
            name=name,
            inputs=graph.inputs,
            outputs=graph.outputs,
            tensors=list(map(_Packed, offsets)),
            operators=[self._operator(operator, graph.tensors) for operator in graph.operators],
        )


def _code(name: str, version: int) -> Any:
    number = getattr(schema().BuiltinOperator, name)
    return _table(
        "OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127), version=version
    )


def pack(
    main: Subgraph,
    start: Subgraph | None,
    signature: tuple[str, Sequence[str], Sequence[str]],
    extras: FileExtras | None,
) -> bytes:
    """Returns the bytes of a file, or refuses one that the format is too small for.

    `start` runs once. `signature` names the function, each input and each output.
    """
    tensors = [*main.tensors, *(start.tensors if start else ())]
    size = sum(map(len, {tensor.data for tensor in tensors if tensor.data}))
    with contextlib.suppress(flatbuffers.builder.BuilderSizeError):
        if size <= MAX_BYTES and len(packed := _pack(main, start, signature, extras)) <= MAX_BYTES:
            return packed
    raise ValueError(
        f"a .tflite file must be smaller than 2 GiB, but this one would be larger, with {size:,} "
        "bytes of constants; split the model, or store it with jaxquant.save"
    )


def _pack(
    main: Subgraph,
    start: Subgraph | None,
    signature: tuple[str, Sequence[str], Sequence[str]],
    extras: FileExtras | None,
) -> bytes:
    packer = _Packer()
    graphs = [packer.subgraph(main, "main")] + ([packer.subgraph(start, "start")] if start else [])
    inputs, outputs = (
        [
            _table("TensorMap", name=key.encode(errors="replace"), tensorIndex=index)
            for key, index in zip(*pair, strict=True)
        ]
        for pair in zip(signature[1:], (main.inputs, main.outputs), strict=True)
    )
    model = _table(
        "Model",
        version=3,
        description="jaxquant",
        operatorCodes=[_code(*code) for code in packer.codes],
        subgraphs=graphs,
        buffers=packer.buffers,
        signatureDefs=[
            _table(
                "SignatureDef",
                signatureKey=signature[0].encode(errors="replace"),
                inputs=inputs,
                outputs=outputs,
            )
        ],
    )
    if extras is not None:
        model.description = extras.description or model.description
        model.metadata = [
            _table("Metadata", name=name, buffer=packer.buffer(data))
            for name, data in extras.metadata
        ]
        if extras.original is not None:
            add_other_graphs(model, extras.original, packer.buffer)
    packer.builder.Finish(model.Pack(packer.builder), IDENTIFIER)
    return with_archive(bytes(packer.builder.Output()), extras.appended if extras else ())
