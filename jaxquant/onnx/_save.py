"""Writes a Model as an ONNX file."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant._exporting.simplify import check_model, file_keys, simplified
from jaxquant._graph.files import as_path, write_atomically
from jaxquant._graph.layer import Layer
from jaxquant._graph.loops import HEADS, Loop, with_loops
from jaxquant._graph.model import Model
from jaxquant._graph.names import unused_name
from jaxquant._graph.passes import is_resizable
from jaxquant._primitives.checks import check_params
from jaxquant._version import __version__
from jaxquant.onnx._builder import Builder
from jaxquant.onnx._nodes import type_number
from jaxquant.onnx._package import onnx_package
from jaxquant.onnx._writers import WRITERS
from jaxquant.onnx._writers.sequences import write_loop

_OPSET, _IR_VERSION = 21, 10  # These are the first that have codes of 4 and 16 bits.
_MAX_BYTES = 2**31 - 1  # Protocol Buffers reads no larger message.
_WITHOUT_OPERATOR = ("input", "constant", "loop", *HEADS)


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes an ONNX graph of QuantizeLinear and DequantizeLinear around standard operators.

    It takes and gives floats, by the keys of `fn`, with any batch size. The state of a streaming
    model is among its inputs and results. ONNX Runtime gives the very codes of a model whose target
    is "onnxruntime", and for another target it rounds in its own way.

    The file appears whole or not at all, and an existing one keeps its permissions.

    Raises:
        ValueError: If a float layer has a step that cannot be written, which the message names, or
            if the file would have 2 GiB or more.
        PermissionError: If the file exists and is read-only.
    """
    onnx = onnx_package()
    check_model(model)
    target = as_path(path)
    if model.nbytes > _MAX_BYTES or (graph := _graph(model)).ByteSize() > _MAX_BYTES - 2**10:
        raise ValueError(
            f"an ONNX file must be smaller than 2 GiB, but the model has {model.nbytes:,} bytes; "
            "split it, or store it with jaxquant.save"
        )
    made = onnx.helper.make_model(
        graph,
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jaxquant",
        producer_version=__version__,
    )
    write_atomically(target, made.SerializeToString())


def _next_key(key: str, stated: dict[str, str]) -> str:
    """Returns the key of the result that replaces a state, given the recipe's keys."""
    for state, result in stated.items():
        if f"{key}/".startswith(f"{state}/"):
            is_position = result.split("/")[0].isdigit()
            return f"{'output_' if is_position else ''}{result}{key.removeprefix(state)}"
    return f"next_{key}"


def _names(model: Model) -> tuple[list[str], list[str]]:
    """Returns the names of the inputs and of the results, which differ, with the state last."""
    (_, inputs, results), states = file_keys(model), model._streaming[1]
    stated = dict(model._signature.options.state if model._signature.options else ())
    taken: list[str] = []
    for key in (*inputs, *states, *results, *(_next_key(key, stated) for key in states)):
        taken.append(unused_name(key.encode(errors="replace").decode() or "input", taken))
    count = len(inputs) + len(states)
    return taken[:count], taken[count:]


def _graph(model: Model) -> Any:
    (streaming, _, successors), (input_names, result_names) = model._streaming, _names(model)
    needed = [*model.outputs, *successors]
    layers = simplified(streaming.layers, needed, "an ONNX file")
    file, takes_any_batch = Builder([*input_names, *result_names]), is_resizable(streaming.layers)
    for layer, name in zip(streaming.inputs, input_names, strict=True):
        file.scope = layer.name
        _read_input(file, layer, name)
    write = functools.partial(_write, file, layers)
    for item in with_loops(layers.values()):
        if isinstance(item, Loop):
            write_loop(file, item, layers, write)
        else:
            write(item)
    for source, name in zip(needed, result_names, strict=True):
        file.add_node("Identity", [file.read(layers[source])], [name])

    def described(layer: Layer, name: str) -> Any:
        shape: list[Any] = list(layer.shape)
        if takes_any_batch:
            shape[0] = "batch" if shape[0] == streaming.inputs[0].shape[0] else None
        dtype = np.float32 if layer.holds_codes and not _takes_bytes(layer) else layer.dtype
        return onnx_package().helper.make_tensor_value_info(name, type_number(dtype), shape)

    results = (layers[name]._replace(options=()) for name in needed)
    return file.graph(
        list(map(described, streaming.inputs, input_names)),
        list(map(described, results, result_names)),
    )


def _takes_bytes(layer: Layer) -> bool:
    """Returns whether `fn` itself takes this input as integers, such as pixels."""
    return ("takes_floats", False) in layer.options


def _read_input(file: Builder, layer: Layer, name: str) -> None:
    if not _takes_bytes(layer):
        file.set_result(layer, name)
    elif layer.dtype == "int8":
        file.set_tensor(
            layer, file.cast(file.node("Add", file.cast(name, np.int32), np.int32(128)), np.uint8)
        )
    else:
        file.set_tensor(layer, name)


def _write(file: Builder, layers: Mapping[str, Layer], layer: Layer) -> None:
    file.scope = layer.name
    try:
        if layer.params is not None:
            check_params("its parameters", layer.params)
        if layer.kind in WRITERS:
            WRITERS[layer.kind](
                file, layer, *(layers[x] for x in layer.inputs), **dict(layer.options)
            )
        elif layer.kind == "result":
            results = file.shared["results", layer.inputs[0]]
            file.set_tensor(layer, results[dict(layer.options)["index"]])
        elif layer.kind not in _WITHOUT_OPERATOR:
            raise ValueError(f"the format has no operator for its kind, {layer.kind}")
    except ValueError as error:
        raise ValueError(f"an ONNX file cannot hold layer {layer.name!r}: {error}") from None
