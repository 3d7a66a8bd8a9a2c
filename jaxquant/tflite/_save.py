"""Writes a Model as a .tflite file."""

import functools
import os
from collections.abc import Iterable, Mapping

from jaxquant._exporting.simplify import check_model, file_keys, simplified
from jaxquant._graph.files import as_path, write_atomically
from jaxquant._graph.kinds.tensors import as_signed
from jaxquant._graph.layer import Layer
from jaxquant._graph.loops import HEADS, Loop, with_loops
from jaxquant._graph.model import Model
from jaxquant._graph.passes import is_resizable, varying_layers
from jaxquant._graph.target import TARGETS
from jaxquant._types.arguments import as_flag
from jaxquant.tflite._builder import Builder
from jaxquant.tflite._cmsis_layers import for_cmsis_nn
from jaxquant.tflite._cmsis_ranks import merge_axes
from jaxquant.tflite._flatbuffer import Subgraph, pack
from jaxquant.tflite._support import check_layer
from jaxquant.tflite._writers import WRITERS, state
from jaxquant.tflite._writers.movement import write_split

_WITHOUT_OPERATOR = ("input", "constant", "state", "loop", *HEADS)
# The writers of these kinds take inputs of another type than their result.
_CHANGING_TYPE = (
    "concatenate",
    "maximum",
    "minimum",
    "table",
    "requantize",
    "layer_norm",
    "rms_norm",
    "group_norm",
    "log_softmax",
)


def save(model: Model, path: str | os.PathLike[str], *, fused_lstm: bool = False) -> None:
    """Writes a file on which the model's target gives its very integers, and floats near its own.

    A model that was loaded keeps its file's metadata, appended files and further signatures. The
    file appears whole or not at all, and an existing one keeps its permissions. Weights in blocks
    run only in LiteRT's default interpreter, whatever the target is.

    Args:
        model: A model from `jaxquant.convert` or `load`.
        path: The file to write.
        fused_lstm: Whether an LSTM for Micro stays one operator. That is far smaller, but with
            CMSIS-NN its state does not last from one call to the next.

    Raises:
        ValueError: If the format or the target cannot hold a layer, which the message names, or
            if the file would have 2 GiB or more.
        PermissionError: If the file exists and is read-only.
    """
    check_model(model)
    target = as_path(path)
    graphs = graphs_of(model, fused_lstm)
    write_atomically(target, pack(*graphs, file_keys(model), model._signature.extras))


def graphs_of(model: Model, fused_lstm: bool) -> tuple[Subgraph, Subgraph | None]:
    """Returns the main graph of the model's file, and the one that sets its first state."""
    if not (target := TARGETS[model.target]).runs_tflite:
        others = " or ".join(f'"{name}"' for name, other in TARGETS.items() if other.runs_tflite)
        raise ValueError(
            f"for a .tflite file, the model's target must be {others}, got {model.target!r}; "
            "convert it again for one of those, or use jaxquant.onnx.save"
        )
    of_state = [name for pair in _successors(model.layers).items() for name in pair]
    layers = simplified(model.layers, [*model.outputs, *of_state], "a .tflite file")
    fused_lstm = as_flag("fused_lstm", fused_lstm)
    if target.may_use_cmsis_nn:
        layers = for_cmsis_nn(list(layers.values()), fused_lstm)
    successors = _successors(layers.values())
    states = [layers[name] for name in successors]
    has_state = bool(states) or any(layer.kind == "lstm" for layer in model.layers)
    takes_any_batch = is_resizable(model.layers) and not has_state
    file = Builder(model.target, layers, varying_layers(layers.values()) if takes_any_batch else ())
    variables = state.variables_of(states, model._signature.extras)
    write, handles = functools.partial(_write, file, layers), state.read_variables(file, variables)
    for item in with_loops(layers.values()):
        if isinstance(item, Loop):
            for head in item.heads("carry"):
                write(head)
            state.write_loop(file, item, layers, write)
        else:
            write(item)
    for handle, name in zip(handles, successors.values(), strict=True):
        file.operator("ASSIGN_VARIABLE", inputs=[handle, file.index(layers[name])])
    if target.may_use_cmsis_nn:
        merge_axes(file)
    main = file.subgraph(model.inputs, [layers[name] for name in model.outputs])
    return main, state.first_values(model.target, variables)


def _successors(layers: Iterable[Layer]) -> dict[str, str]:
    return {layer.name: dict(layer.options)["next"] for layer in layers if layer.kind == "state"}


def _write(file: Builder, layers: Mapping[str, Layer], layer: Layer) -> None:
    inputs = [layers[name] for name in layer.inputs]
    try:
        check_layer(file.target, layer, inputs)
        if layer.kind in _WITHOUT_OPERATOR:
            return
        if layer.kind == "split" and write_split(file, layer, layers):
            return
        if layer.kind not in WRITERS:
            raise ValueError(f"the format has no operator for its kind, {layer.kind}")
        _write_in_one_type(file, layer, inputs)
    except ValueError as error:
        raise ValueError(f"a .tflite file cannot hold layer {layer.name!r}: {error}") from None


def _write_in_one_type(file: Builder, layer: Layer, inputs: list[Layer]) -> None:
    """Writes a layer, and first requantizes uint8 inputs to int8 if its result is signed."""
    if layer.holds_codes and layer.kind not in _CHANGING_TYPE:
        if layer.dtype != "uint8":
            inputs = [
                file.requantized(x, as_signed(x.arrays["to"]))
                if x.dtype == "uint8" and x.holds_codes
                else x
                for x in inputs
            ]
        elif dtypes := {x.dtype for x in inputs if x.holds_codes} - {"uint8"}:
            raise ValueError(
                f"its inputs and its result must have one type, got {sorted({*dtypes, 'uint8'})}"
            )
    WRITERS[layer.kind](file, layer, *inputs, **dict(layer.options))
