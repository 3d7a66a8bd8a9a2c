"""A .tflite file to a Model."""

import os
from pathlib import Path
from typing import Any

from jaxquant._graph.layer import Graph, Layer
from jaxquant._graph.model import Model
from jaxquant._graph.passes import varying_layers
from jaxquant._graph.signature import ResultKeys
from jaxquant.tflite._file import File, Operator, parse
from jaxquant.tflite._operator import OperatorReader, check_shape
from jaxquant.tflite._readers import READERS
from jaxquant.tflite._schema import schema
from jaxquant.tflite._tensors import BYTES, params_of, values_of

_MAX_BYTES = 2**31


def load(path: str | os.PathLike[str] | bytes) -> Model:
    """Reads a full-integer int8 or uint8 model, which then computes what LiteRT's reference does.

    Args:
        path: The file, or its bytes.

    Raises:
        ValueError: If it is damaged, is not full-integer, or has operators that are not supported.
    """
    schema()
    if not isinstance(path, str | os.PathLike | bytes | bytearray | memoryview):
        raise TypeError(f"path must be a path or the bytes of a file, got {type(path).__name__}")
    is_path = isinstance(path, str | os.PathLike)
    try:
        data = _read(Path(path)) if isinstance(path, str | os.PathLike) else bytes(path)
        file = parse(data)
        return _to_model(file._replace(operators=_with_tables(file)), len(data))
    except ValueError as error:
        source = repr(os.fspath(path)) if is_path else "these bytes"
        raise ValueError(f"cannot load {source}: {error}") from None


def _read(path: Path) -> bytes:
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise ValueError(f"it must have at most 2**31 bytes, got {size}")
    with path.open("rb") as stream:
        return stream.read(size)


def _with_tables(file: File) -> list[Operator]:
    """Joins each CAST, ADD and GATHER with which `save` writes a table."""
    joined: list[Operator] = []
    for operator in file.operators:
        joined.append(operator)
        if _is_table(file, joined[-3:]):
            inputs = (*joined[-3].inputs, operator.inputs[0])
            joined[-3:] = [operator._replace(name="table", inputs=inputs)]
    return joined


def _is_table(file: File, operators: list[Operator]) -> bool:
    if [(o.name, len(o.inputs)) for o in operators] != [("CAST", 1), ("ADD", 2), ("GATHER", 2)]:
        return False
    cast, add, gather = operators
    codes, offset, table = (
        file.tensors[i] for i in (*cast.inputs, add.inputs[1], gather.inputs[0])
    )
    return (
        (cast.outputs, add.outputs) == (add.inputs[:1], gather.inputs[1:])
        and (codes.type in BYTES and table.shape == (256,))
        and values_of(offset, "int32").tolist() == [128 * (codes.type == "int8")]
    )


def _check_support(file: File, size: int) -> None:
    unsupported, in_float, referenced = set(), set(), 0
    for operator in file.operators:
        tensors = [file.tensors[i] for i in operator.inputs + operator.outputs if i >= 0]
        referenced += sum(tensor.data.size for tensor in tensors)
        has_floats = any("float" in tensor.type for tensor in tensors)
        if operator.name not in READERS:
            unsupported.add(operator.name)
        elif has_floats and operator.name not in ("QUANTIZE", "DEQUANTIZE", "SHAPE"):
            in_float.add(operator.name)
    problems = {
        "it is a float or hybrid model, not a full-integer one: it has floats in": in_float,
        "it has unsupported operators:": unsupported,
    }
    if found := [f"{text} {', '.join(sorted(names))}" for text, names in problems.items() if names]:
        raise ValueError("; and ".join(found))
    # Each layer gets its own copy of weights that the file shares.
    if referenced > 16 * size + 2**28:
        raise ValueError(f"its {size} bytes would become {referenced} bytes of weights")


def _to_model(file: File, size: int) -> Model:
    _check_support(file, size)
    graph, made = Graph(), dict[int, Any]()
    quantized = {o.inputs[:1]: o.outputs for o in file.operators if o.name == "QUANTIZE"}
    for index in file.inputs:
        tensor = file.tensors[index]
        check_shape(tensor.name, tensor.shape)
        is_float = tensor.type == "float32"
        sources = quantized.get((index,), ()) if is_float else (index,)
        params = params_of(file.tensors[sources[0]]) if sources else None
        made[index] = graph.add_input(tensor.name or "input", tensor.shape, tensor.type, params)
    for place, operator in enumerate(file.operators):
        try:
            READERS[operator.name](OperatorReader(file, operator, graph, made))
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise ValueError(f"operator {place}, {operator.name}: {error}") from None
    outputs = [made.get(index) for index in file.outputs]
    varying = varying_layers(list(graph.layers.values()))
    if not (outputs and all(isinstance(y, Layer) and y.name in varying for y in outputs)):
        raise ValueError("it must have outputs, which its operators compute from its inputs")
    return Model._of(graph, outputs, ResultKeys(()))  # type: ignore[arg-type]
