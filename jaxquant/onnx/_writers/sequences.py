"""Loops and LSTMs. Each time step has operators of its own, which share their weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxquant import ops
from jaxquant._graph.kinds.products import real_weights
from jaxquant._graph.layer import Layer
from jaxquant._graph.loops import Loop
from jaxquant.onnx._builder import Builder, Grid, grid_of
from jaxquant.onnx._weights import as_floats, on_host


def _first_value(file: Builder, head: Layer, first: Layer, like: Layer) -> str:
    value = file.tensor_of(first)
    if head.holds_codes and not (head.dtype == first.dtype and head.has_params_of(first)):
        value = file.rounded(head, file.unfused(file.read(first)))
    return file.at_batch_of(value, head.shape, file.tensor_of(like))


def write_loop(
    file: Builder, loop: Loop, layers: Mapping[str, Layer], write: Callable[[Layer], None]
) -> None:
    carried = {
        head.name: {False: _first_value(file, head, *(layers[name] for name in head.inputs))}
        for head in loop.heads("carry")
    }
    file.steps |= {layer.name: [{} for _ in loop.places] for layer in loop.body}
    for place in loop.places:
        file.tensors |= carried
        for head in loop.heads("step"):
            file.set_tensor(
                head, file.node("Gather", file.tensor_of(layers[head.inputs[0]]), place, axis=1)
            )
        for layer in loop.inner:
            write(layer)
        carried = {name: file.tensors[after] for name, after in loop.successors.items()}
        for layer in loop.body:
            file.steps[layer.name][place] = file.tensors[layer.name]


def _stacked(file: Builder, steps: list[str], axis: int) -> str:
    return file.node("Concat", *(file.node("Unsqueeze", x, [axis]) for x in steps), axis=axis)


def _collect(file: Builder, layer: Layer, x: Layer, loop: Layer, *, index: int | None) -> None:
    def at_step(step: dict[bool, str]) -> str:
        file.tensors[x.name] = step
        return file.tensor_of(x)

    steps = file.steps[x.name]
    file.set_tensor(
        layer,
        _stacked(file, list(map(at_step, steps)), 1) if index is None else at_step(steps[index]),
    )


def _lstm_step(
    file: Builder, cell: ops.QLSTM, weights: Any, x: str, output: str, state: str
) -> tuple[str, str]:
    """Returns the floats of the next output and of the next cell state."""
    node, (count, units) = file.node, cell.bias.shape
    sums = node("Add", node("MatMul", x, weights[0]), node("MatMul", output, weights[1]))
    of_input = np.asarray(cell.input.scale * on_host(cell.input_weights).scale).ravel()
    of_bias = np.broadcast_to(of_input, count * units).reshape(count, units)
    if cell.norm_weights is not None:
        of_bias = np.asarray(cell.norm_weights.scale) / 1024
    bias = np.asarray(cell.bias) * of_bias

    def gate(index: int, function: str, state: str | None) -> str:
        own = node("Slice", sums, [index * units], [(index + 1) * units], [1])
        if cell.peephole is not None and state is not None:
            own = node("Add", own, node("Mul", state, real_weights(cell.peephole)[index]))
        if cell.norm_weights is None:
            return node(function, node("Add", own, bias[index]))
        gain = real_weights(cell.norm_weights)[index]
        return node(function, node("LayerNormalization", own, gain, bias[index], epsilon=1e-8))

    forget_gate = gate(count - 3, "Sigmoid", state)
    input_gate = gate(0, "Sigmoid", state) if count == 4 else node("Sub", 1.0, forget_gate)
    state = node(
        "Add",
        node("Mul", forget_gate, state),
        node("Mul", input_gate, gate(count - 2, "Tanh", None)),
    )
    limit = min(cell.cell_clip or np.inf, 2**15 * cell.cell_scale)
    state = node("Clip", state, -float(limit), float(limit))
    hidden = node("Mul", gate(count - 1, "Sigmoid", state), node("Tanh", state))
    if cell.projection is None:
        return hidden, state
    rounded = file.unfused(
        file.dequantized(file.quantized(hidden, Grid.of(cell.hidden)), Grid.of(cell.hidden))
    )
    output = node("MatMul", rounded, weights[2])
    if cell.projection_bias is not None:
        step = np.asarray(cell.hidden.scale * on_host(cell.projection).scale).ravel()
        output = node("Add", output, np.asarray(cell.projection_bias) * step)
    limit = cell.projection_clip or np.inf
    return node("Clip", output, -float(limit), float(limit)), state


def _lstm(file: Builder, layer: Layer, x: Layer, *first: Layer, time_major: bool) -> None:
    """Computes the gates in float, and rounds the output and the cell state after each step."""
    cell, axis, (output, state) = (
        layer.arrays["cell"],
        int(not time_major),
        map(file.tensor_of, first),
    )
    matrices = filter(None, (cell.input_weights, cell.recurrent_weights, cell.projection))
    step = functools.partial(
        _lstm_step, file, cell, [as_floats(file, on_host(w)) for w in matrices]
    )
    sequence, grids, outputs = file.unfused(file.read(x)), list(map(grid_of, first)), []
    for place in range(x.shape[axis]):
        reals = map(file.unfused, map(file.dequantized, (output, state), grids))
        output, state = map(
            file.quantized, step(file.node("Gather", sequence, place, axis=axis), *reals), grids
        )
        outputs.append(output)
    file.set_tensor(layer, _stacked(file, outputs, axis))
    file.shared["results", layer.name] = None, output, state


WRITERS: dict[str, Callable[..., None]] = {"collect": _collect, "lstm": _lstm}
