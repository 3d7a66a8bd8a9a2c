"""Writes Micro's LSTM as the operators that it is made of, with its state in variables.

The LSTM kernel of CMSIS-NN starts afresh in each call. These operators give the codes of Micro's
reference kernel, and keep the state, with either set of kernels.
"""

from typing import Any

import jax
import numpy as np

from jaxquant._graph.layer import Graph, Layer
from jaxquant._primitives.quantize import quantize
from jaxquant._types.qparams import QParams
from jaxquant._types.qtype import QSYMM16
from jaxquant.ops._recurrent.lstm import GATE_SCALE

POINTWISE: dict[str, Any] = {"strides": (1, 1), "padding": "VALID", "dilation": (1, 1), "groups": 1}


def _wide(scale: Any) -> QParams:
    return QParams(scale, 0, QSYMM16)


def lstm_by_steps(graph: Graph, layer: Layer, x: Layer) -> Layer:
    """Adds the layers of an unrolled LSTM, and returns the one with all time steps' outputs."""
    cell, axis = layer.arrays["cell"], int(not dict(layer.options)["time_major"])
    batch, length, units = x.shape[1 - axis], x.shape[axis], cell.bias.shape[1]
    of_sums, of_gates, of_state = _wide(GATE_SCALE), _wide(2.0**-15), _wide(cell.cell_scale)

    def add(kind: str, inputs: list[Layer], to: Any, arrays: Any = None, **options: Any) -> Layer:
        return graph.add(
            f"{layer.name}/{kind}_{len(graph.layers)}",
            kind,
            inputs,
            {"to": to, **(arrays or {})},
            **options,
        )

    def combine(kind: str, a: Layer, b: Layer, to: QParams) -> Layer:
        return add(kind, [a, b], to, activation=None)

    def part(x: Layer, axis: int, start: int, size: int, kind: str = "slice") -> Layer:
        bounds = [(start, start + size, 1) if i == axis else (None, None, 1) for i in range(4)]
        return add(
            kind,
            [x],
            x.params,
            bounds=tuple(bounds),
            shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]),
        )

    def sums(x: Layer, packed: Any, bias: Any) -> Layer:
        arrays = {
            "w": jax.tree.map(lambda leaf: leaf[None, None], packed.unpack()),
            "bias": bias.ravel(),
        }
        return add("conv", [x], of_sums, arrays, activation=None, has_int32_sums=True, **POINTWISE)

    def widened(x: Layer) -> Layer:
        return add("requantize", [x], _wide(x.arrays["to"].scale))

    shape = (batch, 1, 1, units) if axis else (1, batch, 1, units)
    firsts = [
        add("state", [], to, {"values": quantize(np.zeros(shape), to).values}, next=None)
        for to in (cell.output, of_state)
    ]
    images = add("reshape", [x], x.params, shape=(*x.shape[:2], 1, x.shape[2]))
    of_input = sums(widened(images), cell.input_weights, cell.bias)
    output, state = firsts
    outputs = []
    for place in range(length):
        of_output = sums(widened(output), cell.recurrent_weights, 0 * cell.bias)
        total = combine("add", part(of_input, axis, place, 1), of_output, of_sums)
        input_gate, forget_gate, update, output_gate = (
            add(kind, [part(total, 3, index * units, units, "split")], of_gates)
            for index, kind in enumerate(("sigmoid", "sigmoid", "tanh", "sigmoid"))
        )
        kept = combine("multiply", forget_gate, state, of_state)
        new = combine("multiply", input_gate, update, of_state)
        state = combine("add", kept, new, of_state)
        limit = int(min(cell.cell_clip / cell.cell_scale, 2**15 - 1)) if cell.cell_clip else 0
        for kind, code in (("maximum", -limit), ("minimum", limit)) if limit else ():
            bound = add("constant", [], of_state, {"values": np.array([code], np.int16)})
            state = add(kind, [state, bound], of_state)
        squashed = add("tanh", [state], of_gates)
        hidden = combine("multiply", squashed, output_gate, _wide(cell.output.scale))
        outputs.append(output := add("requantize", [hidden], cell.output))
    for first, last in zip(firsts, (output, state), strict=True):
        graph.layers[first.name] = first._replace(options=(("next", last.name),))
    return add("concatenate", outputs, cell.output, axis=axis) if length > 1 else output
