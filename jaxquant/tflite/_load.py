"""Reads a .tflite file into a Model."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxquant._graph.layer import Graph, Layer
from jaxquant._graph.model import Model
from jaxquant._graph.passes import varying_layers
from jaxquant._graph.signature import Signature
from jaxquant._graph.target import DEFAULT_TARGET, as_target
from jaxquant.tflite._archive import read_archive
from jaxquant.tflite._file import File, parse
from jaxquant.tflite._idioms import fuse_idioms
from jaxquant.tflite._operator import OperatorReader, check_shape
from jaxquant.tflite._readers import SUPPORTED, reader_of
from jaxquant.tflite._readers.variables import name_successors, used_variables
from jaxquant.tflite._schema import MAX_BYTES, schema
from jaxquant.tflite._tensors import CODES, PLAIN, has_codes, params_of, require_type


def load(path: str | os.PathLike[str] | bytes, *, target: str = DEFAULT_TARGET) -> Model:
    """Reads a model whose activations are int8, uint8, int16 or float32, in any mixture.

    Args:
        path: The file, or its bytes.
        target: The runtime whose integers it computes, as for `jaxquant.convert`.

    Raises:
        ValueError: If it is damaged, or has operators that are not supported.
    """
    schema()
    target = as_target(target).name
    if not isinstance(path, str | os.PathLike | bytes | bytearray | memoryview):
        raise TypeError(f"path must be a path or the bytes of a file, got {type(path).__name__}")
    is_path = isinstance(path, str | os.PathLike)
    try:
        data = _read(Path(path)) if isinstance(path, str | os.PathLike) else bytes(path)
        file = parse(data)
        file = _with_float_constants(file._replace(operators=fuse_idioms(file)))
        extras = file.extras and dataclasses.replace(file.extras, appended=read_archive(data))
        return _to_model(file._replace(extras=extras), len(data), target)
    except ValueError as error:
        source = repr(os.fspath(path)) if is_path else "these bytes"
        raise ValueError(f"cannot load {source}: {error}") from None


def _read(path: Path) -> bytes:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"it must be smaller than 2 GiB, got {size:,} bytes")
    with path.open("rb") as stream:
        return stream.read(size)


def _with_float_constants(file: File) -> File:
    """Drops each DEQUANTIZE of a constant, whose result then stands as a constant itself."""
    tensors, operators = list(file.tensors), []
    for operator in file.operators:
        name, inputs, outputs, *_ = operator
        if name == "DEQUANTIZE" and len(inputs) == len(outputs) == 1:
            source, result = tensors[inputs[0]], tensors[outputs[0]]
            if source.data.size and source.source is None and result.type == "float32":
                tensors[outputs[0]] = result._replace(
                    shape=source.shape, data=source.data, source=source
                )
                continue
        operators.append(operator)
    return file._replace(tensors=tensors, operators=operators)


def _check_support(file: File, size: int) -> None:
    unsupported, types, referenced = set(), set(), 0
    for operator in file.operators:
        tensors = [file.tensors[i] for i in operator.inputs + operator.outputs if i >= 0]
        referenced += sum(tensor.data.size for tensor in tensors)
        types |= {tensor.type for tensor in tensors} - {*CODES, *PLAIN, "int4", "int64", "resource"}
        if operator.name not in SUPPORTED:
            unsupported.add(operator.name)
    problems = {
        "it has unsupported types:": types,
        "it has unsupported operators:": unsupported,
    }
    if found := [f"{text} {', '.join(sorted(names))}" for text, names in problems.items() if names]:
        raise ValueError("; and ".join(found))
    # A Model has its own copy of the weights for each layer, though the file may share them.
    if referenced > 16 * size + 2**28:
        raise ValueError(f"its {size} bytes would become {referenced} bytes of weights")


def _inputs(file: File) -> list[int]:
    """Returns the file's inputs, except any that gives a TRANSPOSE_CONV its output shape.

    The shape that the file states for that output is used in its place.
    """
    shapes = {o.inputs[0] for o in file.operators if o.name == "TRANSPOSE_CONV" and o.inputs}
    return [index for index in file.inputs if index not in shapes]


def _to_model(file: File, size: int, target: str) -> Model:
    _check_support(file, size)
    graph, made = Graph(target), dict[Any, Any]()
    quantized = {o.inputs[:1]: o.outputs for o in file.operators if o.name == "QUANTIZE"}
    for index in _inputs(file):
        check_shape((tensor := file.tensors[index]).name, tensor.shape)
        require_type(tensor, *CODES, *PLAIN)
        sources = (
            quantized.get((index,), ())
            if tensor.type == "float32"
            else ((index,) if has_codes(tensor) else ())
        )
        params = params_of(file.tensors[sources[0]]) if sources else None
        made[index] = graph.add_input(tensor.name or "input", tensor.shape, tensor.type, params)
    for place, operator in enumerate(file.operators):
        try:
            op = OperatorReader(file, operator, graph, made)
            reader_of(op)(op)
        except (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError) as error:
            raise ValueError(f"operator {place}, {operator.name}: {error}") from None
    name_successors(graph, made)
    outputs: list[Any] = [made.get(index) for index in file.outputs]
    varying = varying_layers(list(graph.layers.values()))
    if not (
        _inputs(file)
        and outputs
        and all(isinstance(y, Layer) and y.name in varying for y in outputs)
    ):
        raise ValueError("it must have outputs, which its operators compute from its inputs")
    extras = file.extras and dataclasses.replace(file.extras, variables=used_variables(made))
    return Model._of(graph, outputs, _signature(file._replace(extras=extras)))


def _keys(entries: Sequence[tuple[int, str]], indices: Sequence[int]) -> tuple[str, ...]:
    """Returns the key of each tensor, or "". One that is listed twice takes its keys in turn."""
    keys = collections.defaultdict(list)
    for index, key in reversed(entries):
        keys[index].append(key)
    return tuple(keys[index].pop() if keys[index] else "" for index in indices)


def _signature(file: File) -> Signature:
    name, *entries = file.signature or ("", [], [])
    inputs, outputs = map(_keys, entries, (_inputs(file), file.outputs))
    if any("" in keys or len(set(keys)) < len(keys) for keys in (inputs, outputs)):
        return Signature(extras=file.extras)
    paths = tuple((key,) for key in outputs) if len(outputs) > 1 else ()
    return Signature(paths, (name, inputs, outputs), extras=file.extras)
