"""Writes loops, and the variables that hold the state of a streaming model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant._graph.layer import Layer
from jaxquant._graph.loops import Loop
from jaxquant._graph.signature import FileExtras
from jaxquant.tflite._builder import Builder
from jaxquant.tflite._flatbuffer import Subgraph
from jaxquant.tflite._writers.movement import at_batch_of


def _unpack(file: Builder, head: Layer, x: Layer, length: int) -> list[int]:
    """Returns a tensor for each time step. A mask that the target cannot unpack goes as floats."""
    whole, dtype = file.index(x), head.dtype
    if dtype == "bool" and file.target.lacks_operator("UNPACK", dtype):
        whole = file.operator("CAST", inputs=[whole], output=file.tensor_like(x, dtype=np.float32))
        dtype = "float32"
    parts = [file.tensor_like(head, name=head.name, dtype=dtype) for _ in range(length)]
    file.operator("UNPACK", "Unpack", inputs=[whole], output=parts, num=length, axis=1)
    if dtype == head.dtype:
        return parts
    zero = file.constant(np.zeros(1, np.float32))
    return [
        file.operator("GREATER", inputs=[y, zero], output=file.tensor_like(head)) for y in parts
    ]


def write_loop(
    file: Builder, loop: Loop, layers: Mapping[str, Layer], write: Callable[[Layer], None]
) -> None:
    """Unrolls a loop. Each time step has operators of its own, which share their weights."""
    length, carried, seen = len(loop.places), {}, {}
    for head in loop.heads("carry"):
        first, like = (layers[name] for name in head.inputs)
        x = file.requantized(first, head.arrays["to"]) if head.holds_codes else first
        carried[head.name] = (
            at_batch_of(file, x, like) if first.kind == "constant" else file.index(x)
        )
    for head in loop.heads("step"):
        seen[head.name] = _unpack(file, head, layers[head.inputs[0]], length)
    file.steps |= {layer.name: [-1] * length for layer in loop.body}
    for place in loop.places:
        for layer in loop.inner:
            file.indices.pop(layer.name, None)
        file.indices |= carried | {name: parts[place] for name, parts in seen.items()}
        for layer in loop.inner:
            source = layers[layer.inputs[0]]
            if (
                layer.kind == "requantize"
                and layer.dtype == source.dtype
                and layer.has_params_of(source)
            ):
                file.indices[layer.name] = file.index(source)
            else:
                write(layer)
        carried = {name: file.indices[after] for name, after in loop.successors.items()}
        for layer in loop.body:
            file.steps[layer.name][place] = file.indices[layer.name]


def write_collect(file: Builder, layer: Layer, x: Layer, loop: Layer, *, index: int | None) -> None:
    steps = file.steps[x.name]
    if index is None:
        file.write(layer, *steps, operator=("PACK", "Pack"), valuesCount=len(steps), axis=1)
    else:
        file.write(layer, steps[index], file.constant((-1, *layer.shape[1:])), operator=["RESHAPE"])


class Variable(NamedTuple):
    state: Layer
    container: str
    name: str


def variables_of(states: Sequence[Layer], extras: FileExtras | None) -> list[Variable]:
    """Returns a variable for each state. Those of a loaded file keep their names."""
    loaded = extras.variables if extras and extras.original else ()
    if unread := [name for state, _, name in loaded if not state]:
        raise ValueError(
            f"the loaded file's first graph only writes the variable {unread[0]!r}, which a Model "
            "does not keep, and so the file's other signatures would lose it"
        )
    names = {state: (container, name) for state, container, name in loaded}
    return [Variable(state, *names.get(state.name, ("", state.name))) for state in states]


def _handle(file: Builder, variable: Variable) -> int:
    names: dict[str, Any] = {"container": variable.container or None, "sharedName": variable.name}
    output = file.tensor((), "resource")
    return file.operator("VAR_HANDLE", "VarHandle", inputs=[], output=output, **names)


def read_variables(file: Builder, variables: Sequence[Variable]) -> list[int]:
    """Writes the operators that read each variable into its state, and returns the handles."""
    if variables:
        file.operator("CALL_ONCE", "CallOnce", inputs=[], initSubgraphIndex=1)
    handles = [_handle(file, variable) for variable in variables]
    for handle, variable in zip(handles, variables, strict=True):
        file.write(variable.state, handle, operator=["READ_VARIABLE"])
    return handles


def first_values(target: str, variables: Sequence[Variable]) -> Subgraph | None:
    """Returns the graph that gives the variables their initial values, if there are any."""
    start = Builder(target, (), ())
    for variable in variables:
        values = start.constant(variable.state.arrays["values"], variable.state.params)
        start.operator("ASSIGN_VARIABLE", inputs=[_handle(start, variable), values])
    return start.subgraph() if variables else None
