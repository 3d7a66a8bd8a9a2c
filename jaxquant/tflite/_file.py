"""Reads the flatbuffer into plain records, trusting none of its sizes and indices."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant._graph.signature import FileExtras
from jaxquant.tflite._schema import IDENTIFIER, names_of, schema

_MAX_ITEMS = 2**16
_MAX_OPERANDS, _MAX_RANK, _MAX_NAME = 2**12, 8, 2**12
# These entries name tensors or operators by their indices, which change when a model is saved.
_STALE_METADATA = ("OfflineMemoryAllocation", "COMPRESSION_METADATA", "model_control_dependencies")


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str  # the schema's name in lower case, which is NumPy's for the usual ones
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int  # along which its scales lie
    data: np.ndarray  # its bytes, which are empty unless it is a constant
    blocks: Any = None  # if its scales are in blocks: the tensor that holds them, and their span
    source: "Tensor | None" = None  # the constant that a DEQUANTIZE turned into this one


class Operator(NamedTuple):
    name: str
    inputs: tuple[int, ...]  # -1 is an operand that is left out
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: dict[str, Any]


class File(NamedTuple):
    tensors: list[Tensor]
    operators: list[Operator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    start: "File | None" = None  # the graph that runs once, before the first call
    # The signature's name, and for each input and output the index of its tensor and its key.
    signature: tuple[str, list[tuple[int, str]], list[tuple[int, str]]] | None = None
    extras: FileExtras | None = None


class _Damage(Exception):
    pass


def parse(data: bytes) -> File:
    if data[4:8] != IDENTIFIER:
        came = f"starts with {data[:8]!r}" if data else "is empty"
        raise ValueError(f"it is no .tflite file: it {came}")
    try:
        return _parse(schema().Model.GetRootAs(data), data)
    except _Damage as damage:
        raise ValueError(f"it is damaged or too large: {damage}") from None
    except (struct.error, IndexError, OverflowError, TypeError, ValueError):
        raise ValueError("it is truncated or damaged: it points past its own end") from None


def _parse(model: Any, data: bytes) -> File:
    if model.Version() != 3 or model.SubgraphsLength() == 0:
        raise _Damage(f"it must have version 3 and a graph, got version {model.Version()}")
    buffers = [buffer_of(buffer, data) for buffer in _tables(model, "Buffers")]
    codes = list(map(_operator_name, _tables(model, "OperatorCodes")))
    graphs = _tables(model, "Subgraphs")
    file = _graph(graphs[0], buffers, codes)
    starts = {
        o.options.get("initSubgraphIndex", 0) for o in file.operators if o.name == "CALL_ONCE"
    }
    if len(starts) > 1 or min(starts, default=1) < 1:
        raise _Damage(f"it may call one other graph once, but names the graphs {sorted(starts)}")
    start = _graph(_item(graphs, starts.pop(), "graph"), buffers, codes) if starts else None
    signature = _signature(model)
    has_others = len(graphs) > 1 + bool(start) or model.SignatureDefsLength() > 1
    if signature and sorted(index for index, _ in signature[2]) != sorted(file.outputs):
        has_others = True  # A Model has one key for each output, and so cannot stand for this.
    for graph in graphs[1:] if has_others else ():
        _graph(graph, buffers, codes)  # `save` will copy it, and so it must be sound.
    entries = {
        _text(x.Name()): _item(buffers, x.Buffer(), "buffer") for x in _tables(model, "Metadata")
    }
    if sum(entry.size for entry in entries.values()) > len(data):
        raise _Damage("its metadata has more bytes than the file")
    metadata = tuple(
        (name, entry.tobytes()) for name, entry in entries.items() if name not in _STALE_METADATA
    )
    extras = FileExtras(_text(model.Description()), metadata, (), data if has_others else None)
    return file._replace(start=start, signature=signature, extras=extras)


def _signature(model: Any) -> Any:
    for signature in (s for s in _tables(model, "SignatureDefs") if s.SubgraphIndex() == 0):
        inputs, outputs = (
            [(entry.TensorIndex(), _text(entry.Name())) for entry in _tables(signature, role)]
            for role in ("Inputs", "Outputs")
        )
        return _text(signature.SignatureKey()), inputs, outputs
    return None


def _graph(graph: Any, buffers: list[np.ndarray], codes: list[str]) -> File:
    tensors = [_tensor(tensor, buffers) for tensor in _tables(graph, "Tensors")]
    tensors = [
        x._replace(blocks=(_item(tensors, x.blocks.scales, "tensor"), x.blocks.blockSize))
        if x.blocks
        else x
        for x in tensors
    ]

    def indices(table: Any, field: str, least: int = 0) -> tuple[int, ...]:
        found = tuple(_vector(table, field, _MAX_OPERANDS).tolist())
        if not all(least <= index < len(tensors) for index in found):
            raise _Damage(f"it has {len(tensors)} tensors, but names the tensors {found}")
        return found

    operators = [
        Operator(
            _item(codes, operator.OpcodeIndex(), "operator code"),
            indices(operator, "Inputs", -1),
            indices(operator, "Outputs"),
            indices(operator, "Intermediates"),
            _options(operator),
        )
        for operator in _tables(graph, "Operators")
    ]
    return File(tensors, operators, indices(graph, "Inputs"), indices(graph, "Outputs"))


def _length(table: Any, field: str, limit: int) -> int:
    if (length := getattr(table, f"{field}Length")()) > limit:
        raise _Damage(f"a list of {field.lower()} may have {limit} entries, got {length}")
    return length


def _tables(table: Any, field: str) -> list[Any]:
    read: Callable[[int], Any] = getattr(table, field)
    return [read(index) for index in range(_length(table, field, _MAX_ITEMS))]


def _vector(table: Any, field: str, limit: int = 2**31) -> np.ndarray:
    """Returns a field's vector as a view of the file's bytes, which is empty if it is absent."""
    is_empty = table is None or _length(table, field, limit) == 0
    return np.zeros(0, np.uint8) if is_empty else getattr(table, f"{field}AsNumpy")()


def _item(items: Sequence[Any], index: int, kind: str) -> Any:
    if not 0 <= index < len(items):
        raise _Damage(f"it has {len(items)} {kind}s, but names {kind} {index}")
    return items[index]


def _text(name: bytes | None) -> str:
    return (name or b"")[:_MAX_NAME].decode(errors="replace")


def buffer_of(buffer: Any, data: bytes) -> np.ndarray:
    if buffer.Offset() > 1:  # the bytes follow the flatbuffer
        return np.frombuffer(data, np.uint8, min(buffer.Size(), len(data)), buffer.Offset())
    return _vector(buffer, "Data")


def _operator_name(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    name = names_of("BuiltinOperator").get(number, f"operator {number}")
    return f"CUSTOM {_text(code.CustomCode())!r}" if name == "CUSTOM" else name


def _tensor(tensor: Any, buffers: list[np.ndarray]) -> Tensor:
    kind = names_of("TensorType").get(tensor.Type(), f"type {tensor.Type()}").lower()
    details = (found := tensor.Quantization()) and schema().QuantizationDetailsCreator(
        found.DetailsType(), found.Details()
    )
    blocks = details if hasattr(details, "blockSize") else None
    if blocks and blocks.zeroPoints >= 0:
        kind = f"{kind} in blocks with zero points"
    return Tensor(
        _text(tensor.Name()),
        tuple(_vector(tensor, "Shape", _MAX_RANK).tolist()),
        kind if tensor.Sparsity() is None else f"sparse {kind}",
        _vector(tensor.Quantization(), "Scale"),
        _vector(tensor.Quantization(), "ZeroPoint"),
        0 if tensor.Quantization() is None else tensor.Quantization().QuantizedDimension(),
        _item(buffers or [np.zeros(0, np.uint8)], tensor.Buffer(), "buffer"),
        blocks,
    )


def _options(operator: Any) -> dict[str, Any]:
    made = schema().BuiltinOptionsCreator(operator.BuiltinOptionsType(), operator.BuiltinOptions())
    return {} if made is None else vars(made)
